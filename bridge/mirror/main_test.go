package mirror

import (
	"flag"
	"testing"

	"go.uber.org/goleak"
)

func TestMain(m *testing.M) {
	_ = flag.Set("test.parallel", "8") // the tests mostly wait for slow links; the command line still wins
	goleak.VerifyTestMain(m)
}

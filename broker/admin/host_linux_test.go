package admin

import (
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/shirou/gopsutil/v3/common"
)

func TestTheHottestSensorThatWorksIsShown(t *testing.T) {
	sys := t.TempDir()
	ctx := context.WithValue(t.Context(), common.EnvKey, common.EnvMap{common.HostSysEnvKey: sys})
	if h := ReadHost(ctx, sys); h.Celsius != nil || h.MemoryBytes == 0 || h.DiskBytes == 0 || h.Load == nil {
		t.Errorf("without sensors: %+v", h)
	}
	for name, reading := range map[string]string{"cpu_thermal": "61300", "board": "40000", "unwired": "127000", "broken": "?"} {
		dir := filepath.Join(sys, "class/hwmon/hwmon-"+name)
		must(t, os.MkdirAll(dir, 0o700))
		must(t, os.WriteFile(filepath.Join(dir, "name"), []byte(name+"\n"), 0o600))
		must(t, os.WriteFile(filepath.Join(dir, "temp1_input"), []byte(reading+"\n"), 0o600))
	}
	if h := ReadHost(ctx, sys); h.Celsius == nil || *h.Celsius != 61.3 || h.Sensor != "cpu_thermal" {
		t.Errorf("%+v", h)
	}
}

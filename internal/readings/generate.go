package readings

import (
	"fmt"
	"math/rand/v2"
	"strconv"
	"time"
)

// A pump's sensors, each with its usual value and its noise.
var sensors = []struct {
	name        string
	mean, noise float64
}{
	{"accel1_rms", 0.2, 0.004},
	{"accel2_rms", 0.27, 0.005},
	{"current", 2.2, 0.4},
	{"pressure", 0.1, 0.25},
	{"temperature", 88, 0.3},
	{"thermocouple", 27, 0.02},
	{"voltage", 228, 10},
	{"flow_rms", 122, 0.6},
}

var firstReading = time.Date(2026, time.January, 1, 0, 0, 0, 0, time.UTC)

// Generate returns count readings from pumps that take turns, on the topics plant/pump-NN/telemetry.
// A payload is JSON of about 190 bytes whose field "ts" is unique within its topic.
// The same seed gives the same readings.
func Generate(seed uint64, devices, count int) []Reading {
	random := rand.New(rand.NewPCG(seed, 0))
	topics := make([]string, devices)
	for i := range topics {
		topics[i] = fmt.Sprintf("plant/pump-%02d/telemetry", i+1)
	}
	all := make([]Reading, count)
	for i := range all {
		at := firstReading.Add(time.Duration(i/devices) * time.Second)
		all[i] = Reading{Topic: topics[i%devices], Payload: payload(random, at)}
	}
	return all
}

func payload(random *rand.Rand, at time.Time) []byte {
	out := append(make([]byte, 0, 208), `{"ts":"`...)
	out = append(at.AppendFormat(out, time.RFC3339), '"')
	for _, sensor := range sensors {
		out = append(append(append(out, `,"`...), sensor.name...), `":`...)
		out = strconv.AppendFloat(out, sensor.mean+sensor.noise*random.NormFloat64(), 'g', 6, 64)
	}
	return append(out, '}')
}

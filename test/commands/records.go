package commands

import (
	"fmt"
	"slices"
	"strings"

	"ferry/broker"
)

func topics(s Shell) {
	s.Create("t.one", "--partitions 2 --replication-factor 1 --config retention.ms=3600000 --config cleanup.policy=compact,delete")
	s.Create("t-one", "--partitions 1")
	s.Fails("", "topics --create --topic t.one", `cannot create topic "t.one"`, "TOPIC_ALREADY_EXISTS")
	s.Equal(s.OK("topics --create --topic t.one --if-not-exists --json"), `{"topic":"t.one","result":"exists"}`+"\n")
	s.Fails("", "topics --create --topic t-bad --config no.such=1", "no.such", "INVALID_CONFIG")
	s.Fails("", "topics --create --topic t-bad --replication-factor 3", "INVALID_REPLICATION_FACTOR")
	s.Equal(s.OK("topics --list --topic t.o.*"), "t-one\nt.one\n")
	s.Contains(s.OK("topics --describe --topic t.one"),
		"\tPartitionCount: 2\tReplicationFactor: 1\tConfigs: cleanup.policy=compact,delete,", "retention.ms=3600000",
		"\n\tTopic: t.one\tPartition: 1\tLeader: 1\tReplicas: 1\tIsr: 1\t")
	overridden := s.OK("topics --describe --topic t.o.* --topics-with-overrides")
	if !strings.HasPrefix(overridden, "Topic: t.one") || strings.Count(overridden, "\n") != 1 {
		s.Fatalf("got %q", overridden)
	}
	s.Equal(s.OK("topics --describe --topic t.one --under-replicated-partitions --unavailable-partitions"), "")

	s.OK("topics --alter --topic t.one --partitions 3 --config retention.bytes=9000000 --delete-config retention.ms")
	s.Await("topics --describe --json --topic t.one", Having(`"partition_count":3`))
	configs := decode[struct{ Configs map[string]string }](s, s.OK("topics --describe --json --topic t.one")).Configs
	if configs["retention.bytes"] != "9000000" || configs["retention.ms"] == "3600000" {
		s.Fatalf("got %v", configs)
	}
	s.Fails("", "topics --alter --topic t.one --partitions 2", "INVALID_PARTITIONS")

	s.OK("topics --delete --topic t.one")
	s.Await("topics --list --topic t.o.*", func(output string) bool { return output == "t-one" })
	s.Fails("", "topics --delete --topic t-none", `topic "t-none" does not exist`)
	s.OK("topics --delete --topic t-none --if-exists")
}

func lines(s Shell) {
	s.Create("lines", "--partitions 1")
	s.Pipe("plain\n\nwindows\r\n\x1b[2J\xff\nno ending", "produce --topic lines")
	s.Equal(s.OK("consume --topic lines --from-beginning --max-messages 5"), "plain\n\nwindows\n\x1b[2J\xff\nno ending\n")

	s.Pipe("a:1,b:NIL\tk1=v=1\nNIL\tNIL=NIL\n", "produce --topic lines --sync --property parse.key=true --property key.separator== "+
		"--reader-property parse.headers=true --property null.marker=NIL")
	s.Equal(s.OK("consume --topic lines --partition 0 --offset 5 --max-messages 2 --property print.key=true"), "k1\tv=1\nnull\tnull\n")
	s.Equal(s.OK("consume --topic lines --partition 0 --offset 5 --max-messages 2 --property print.partition=true --property print.offset=true "+
		"--property print.epoch=true "+
		"--property print.headers=true --property print.value=false --property key.separator=| --property null.literal=~"),
		"Partition:0|Offset:5|Epoch:0|a:1,b:~\nPartition:0|Offset:6|Epoch:0|NO_HEADERS\n")

	stdout, stderr, status := s.Try("", "consume --topic lines --timeout-ms 200")
	s.Equal(fmt.Sprint(stdout, stderr, status), "Processed a total of 0 messages\n0")
	s.Fails("", "consume --topic lines --partition 1", "no partition 1")
}

// placement's expected partitions are those that Java's console producer chooses; the interop tests check that.
func placement(s Shell) {
	s.Create("placement", "--partitions 7")
	s.Pipe(PlacementInput, "produce --topic placement --property parse.key=true")
	s.Equal(s.Placement("placement"), JavaPlacement)
}

// Keys, and where Java puts them among 7 partitions.
const (
	PlacementInput = "\tv\na\tv\npump-1\tv\npump-2\tv\nplant/line/3\tv\nzähler\tv\n"
	JavaPlacement  = "0=pump-1 1=plant/line/3 2= 2=zähler 5=a 5=pump-2"
)

// Placement says where the records of PlacementInput are.
func (s Shell) Placement(topic string) string {
	output := s.OK("consume --from-beginning --max-messages 6 --property print.partition=true --property print.key=true " +
		"--property print.value=false --property key.separator== --topic " + topic)
	return strings.Join(slices.Sorted(strings.FieldsSeq(strings.ReplaceAll(output, "Partition:", ""))), " ")
}

func binaryJSON(s Shell) {
	s.Create("json", "--partitions 1 --config retention.ms=-1")
	var records string
	for i, fields := range []string{
		`"key":"k","value":"line\nbreak <\u001b\u009b> é","headers":[{"key":"h","value_base64":"/w=="},{"key":"","value":null}]`,
		`"key_base64":"gA==","value_base64":"AP8=","headers":[]`,
		`"key":"","value":null,"headers":[]`,
		`"key":null,"value":"","headers":[]`,
	} {
		records += fmt.Sprintf(`{"topic":"json","partition":0,"offset":%d,"timestamp":1500000000000,"timestamp_type":"CreateTime",%s}`+"\n", i, fields)
	}
	s.Equal(s.Pipe(records+"\n"+`{"value": {"t": 1.50}}`, "produce --topic json --json"), `{"produced":5,"failed":0}`+"\n")
	s.Equal(s.OK("consume --topic json --from-beginning --max-messages 4 --json"), records)
	s.Equal(s.OK("consume --topic json --partition 0 --offset 4 --max-messages 1"), `{"t": 1.50}`+"\n")
	stdout, stderr, _ := s.Try("", "consume --topic json --partition 0 --offset 99 --timeout-ms 500")
	s.Equal(stdout, "")
	s.Contains(stderr, "offset 99 is beyond the end of partition 0; reading from 5")
	s.Fails(`{"temperature":1}`, "produce --topic json --json", "line 1", `unknown field "temperature"`)
}

func codecs(s Shell) {
	s.Create("codecs", "--partitions 1")
	var all string
	for _, flags := range []string{
		"--compression-codec", "--compression-codec snappy", "--compression-codec=lz4", "--producer-property compression.type=zstd",
		"--request-required-acks 1",
	} {
		text := strings.Repeat(flags+"\n", 1000)
		s.Pipe(text, "produce --topic codecs "+flags)
		all += text
	}
	s.Equal(s.OK("consume --topic codecs --from-beginning --max-messages 5000"), all)
}

func failedRecords(s Shell) {
	s.Create("failures", "--partitions 1 --config max.message.bytes=2000")
	small := strings.Repeat("x\n", 1000) // more than one batch may hold
	s.Fails(small+strings.Repeat("y", 3000)+"\n"+strings.Repeat("z", 2<<20)+"\nlast\n", "produce --topic failures",
		"line 1001: MESSAGE_TOO_LARGE", "line 1002: the line is too long", "2 of 1003 records were not acknowledged")
	s.Fails("k\tkeyed\nno key\nk\tunsent\n", "produce --topic failures --property parse.key=true", "stopped at line 2: there is no key separator")
	s.Pipe("end\n", "produce --topic failures")
	s.Equal(s.OK("consume --topic failures --from-beginning --max-messages 1003"), small+"last\nkeyed\nend\n")

	s.Create("failures-compacted", "--partitions 1 --config cleanup.policy=compact")
	s.Fails("no key\n", "produce --topic failures-compacted", "INVALID_RECORD", "1 of 1 records")
	s.Fails("x\n", "produce --topic bad/name", "INVALID_TOPIC")
}

func dedup(s Shell) {
	made := string(broker.DeriveGUID(nil, []byte("a reading")))
	s.Create("dedup", "--partitions 1")
	s.Create("dedup-2", "--partitions 1")
	const produce = "produce --sync --property parse.headers=true --topic "
	s.Pipe("ferry-guid:g1\tfirst\nferry-guid:g1\tsame sender's GUID\n"+
		"ferry-guid:"+made+"\treading\nferry-guid:"+made+"\treading\nferry-guid:"+made+"\tcopied header\n"+
		"other:x\tno GUID\nother:x\tno GUID\n", produce+"dedup")
	stdout, stderr, _ := s.Try("", "consume --topic dedup --from-beginning --dedup --max-messages 5")
	s.Equal(stdout, "first\nreading\ncopied header\nno GUID\nno GUID\n")
	s.Contains(stderr, "Dropped 2 repeats")

	s.Pipe("ferry-guid:g1\tfirst\n", produce+"dedup-2")
	if got := s.OK("consume --include dedup.* --from-beginning --dedup --max-messages 6 --timeout-ms 30000"); strings.Count(got, "first") != 2 {
		s.Fatalf("a GUID of one topic hid a record of another: %q", got)
	}
}

func include(s Shell) {
	for _, topic := range []string{"inc-a", "inc-b", "not-inc-a"} {
		s.Pipe(topic+"\n", "produce --topic "+topic) // which creates it
	}
	got := s.OK("consume --include inc-.* --from-beginning --max-messages 2")
	s.Equal(strings.Join(slices.Sorted(strings.FieldsSeq(got)), " "), "inc-a inc-b")
}

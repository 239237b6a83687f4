package mirror

import (
	"context"
	"errors"

	"github.com/twmb/franz-go/pkg/kerr"

	"ferry/bridge/upstream"
	"ferry/broker"
	"ferry/configs"
)

// checkDownlinks tries what the downlinks need of this mirror's upstream.
func (c *checker) checkDownlinks(ctx context.Context, file *configs.Config) {
	if len(file.Downlinks) == 0 {
		return
	}
	receipts, audited := applyRename(c.config.Rename, broker.TopicReceipts, file.SiteName()), false
	c.checkTopic(ctx, mirroredTopic(receipts, 1, ""), Failed, "the centre would get no receipts")
	conn, err := c.cluster.Any(ctx)
	for _, d := range file.Downlinks {
		switch {
		case d.Mirror != c.config.Name:
		case err != nil:
			c.say(Failed, "downlink %s: upstream cannot be reached: %v", d.Name, err)
		default:
			c.checkDownlink(ctx, conn, d, d.TopicFor(file.SiteName()))
		}
		audited = audited || d.Mirror == c.config.Name && !d.Retain
	}
	if !audited {
		return
	}
	const consequence = "a downlink cannot tell whether its card is an old image, and delivers no command from before its start"
	c.checkTopic(ctx, StartsTopic(), Lacking, consequence)
	for _, name := range []string{receipts, StartsTopic().Name} {
		if conn.TryRead(ctx, name) != nil {
			c.say(Lacking, "topic %s: without Read, %s", name, consequence)
		}
	}
}

func (c *checker) checkDownlink(ctx context.Context, conn *upstream.Conn, d configs.Downlink, name string) {
	topic, err := c.cluster.Describe(ctx, conn, name)
	if err == nil {
		err = conn.TryRead(ctx, name)
	}
	switch {
	case upstream.IsDenial(err):
		c.say(Failed, "downlink %s: no Read on topic %s (%v), so no command would arrive", d.Name, name, err)
		return
	case errors.Is(err, kerr.UnknownTopicOrPartition):
		c.say(Failed, "downlink %s: topic %s is missing; create it upstream", d.Name, name)
		return
	case err != nil:
		c.say(Failed, "downlink %s: topic %s cannot be read: %v", d.Name, name, err)
		return
	}
	c.checkLeaders(ctx, topic, Failed)
	c.say(Passed, "downlink %s: topic %s exists; allowed: Read", d.Name, name)
	if d.Retain {
		return
	}
	if stamps, _ := conn.TopicSetting(ctx, name, "message.timestamp.type"); stamps == "CreateTime" {
		c.say(Lacking, "downlink %s: a command's age goes by its producer's clock; give topic %s message.timestamp.type=LogAppendTime", d.Name, name)
	}
	if heartbeatInterval(c.config, false) == 0 {
		c.say(Lacking, "downlink %s: without a heartbeat, commands are delivered only while the system's clock is synchronised", d.Name)
	}
}

package broker

import (
	"context"
	"errors"

	"ferry/storage"
	"ferry/storage/vfs"
)

// cramp is how things stood when a partition's last rewrite ran out of space.
type cramp struct{ room, logStart int64 }

// rewrite replaces a run of segments, and remembers if that did not fit.
func (b *Broker) rewrite(ctx context.Context, p *Partition, run []storage.Segment, fill func(*storage.Rewriter) (storage.Mark, error)) error {
	err := p.log.Rewrite(ctx, run, fill)
	if p.cramp = nil; errors.Is(err, ErrFull) || vfs.IsNoSpace(err) {
		p.cramp = &cramp{b.store.Usage().Room, p.LogStart()}
	}
	return err
}

// cramped says that another rewrite would only wear the card and fail again.
func (b *Broker) cramped(p *Partition) bool {
	return p.cramp != nil && p.LogStart() == p.cramp.logStart && b.store.Usage().Room < p.cramp.room+slackBytes
}

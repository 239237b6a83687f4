package quorum

import (
	"context"

	"ferry/broker/cluster/control"
	"ferry/storage/state"
)

// Release erases a stopped node's membership. The shared keys with the prefix become the node's own.
func Release(ctx context.Context, disk Disk, prefix string) error {
	found, err := load(disk, false)
	if err != nil {
		return err
	}
	m := &member{Config: Config{Machine: control.NewMachine()}, life: life{store: found.store}}
	if err := m.restore(found.snapshot); err != nil {
		return err
	}
	var ops []state.Op
	deleteAll := func(prefix string) error {
		return disk.Scan(prefix, func(key string, _ []byte) error {
			ops = append(ops, state.Op{Key: key})
			return nil
		})
	}
	if found.snapshot != nil {
		m.applyRest()
		if err := deleteAll(prefix); err != nil {
			return err
		}
	}
	ops = append(append(ops, m.Machine.List(prefix)...), state.Op{Key: selfKey})
	if err := deleteAll(keyPrefix); err != nil {
		return err
	}
	return disk.Sync(ctx, ops, true)
}

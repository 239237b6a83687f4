package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"

	"ferry/bridge/mirror"
	"ferry/broker"
	"ferry/configs"
	"ferry/storage/vfs"
)

func (g *gateway) startBroker(context.Context) error {
	options := brokerOptions(g.config)
	options.Logger = g.log
	if absolute, err := filepath.Abs(options.DataDir); err == nil {
		options.DataDir = absolute
	}
	g.log.Info("opening the data folder", "path", options.DataDir)
	b, err := broker.Open(options)
	if err != nil {
		return fmt.Errorf("data_dir: %q %w", options.DataDir, explainOpen(err))
	}
	g.broker = b
	g.admin.AddStatus("broker", func() any { return b.Status() })
	return nil
}

func explainOpen(err error) error {
	const change = "change data_dir (--data-dir)"
	switch {
	case errors.Is(err, vfs.ErrLocked):
		return errors.New("is in use by another Ferry; stop that one, or " + change)
	case errors.Is(err, fs.ErrPermission), errors.Is(err, syscall.EROFS):
		return fmt.Errorf("cannot be written (%w); let this user write to it, or %s", err, change)
	case errors.Is(err, syscall.ENOTDIR):
		return errors.New("is not a folder; " + change)
	default:
		return fmt.Errorf("cannot be opened: %w", err)
	}
}

func brokerOptions(c *configs.Config) broker.Options {
	options := broker.Options{
		DataDir:           c.DataDir,
		NodeID:            c.Node.ID,
		NodeName:          c.Node.Name,
		MemoryLimit:       int64(c.MemoryLimit),
		MaxMessageBytes:   int(c.MaxMessageBytes),
		MaxBytes:          int64(c.Storage.MaxBytes),
		MinFree:           int64(c.Storage.MinFree),
		DropOldest:        c.Storage.WhenFull == "drop_oldest",
		CommitInterval:    c.Storage.CommitInterval,
		DedupWindow:       c.Dedup.Window,
		DefaultPartitions: c.TopicDefaults.PartitionCount(),
		DefaultSettings:   c.TopicDefaults.Settings(),
	}
	if c.Storage.Sync == "interval" {
		options.SyncInterval = c.Storage.SyncInterval
	}
	for _, topic := range c.Topics {
		options.Topics = append(options.Topics, broker.TopicSpec{Name: topic.Name, Partitions: topic.PartitionCount(), Settings: topic.Settings()})
	}
	options.Mirrors = mirror.Holds(c.Mirrors)
	return options
}

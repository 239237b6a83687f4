package broker

import "time"

// A slow machine must not look like a full store.
func init() { patienceForRoom = time.Hour }

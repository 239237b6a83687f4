package broker

import "context"

// AdoptCluster durably marks the data folder as that cluster's. FolderClusterID says so from the next start on.
func (b *Broker) AdoptCluster(ctx context.Context, id string) error {
	return b.store.AdoptCluster(ctx, id)
}

package sockets

import (
	"cmp"
	"net"
	"net/netip"
	"slices"

	"ferry/internal/headroom"
)

const (
	// heapCost is what a client with a session takes of Go's memory.
	heapCost = 3 << 10
	// objectCost is the kernel's memory for a socket that has been used and has empty queues, as measured on 64-bit Linux 6.12.
	objectCost = 4 << 10

	// leastCapacity is so few connections that ending them would cure no shortage.
	leastCapacity = 256
	// A collection takes what was made during it for live. So a shortage of up to blip
	// must be found twice in a row, unless calmArrivals have connected since the one before.
	blip, calmArrivals = 4 << 20, 16
	// evictionBatch is how far below the capacity an eviction goes, so that not each arrival needs one.
	evictionBatch = 64
	// newcomers is how many of the newest strangers are taken to be signing in. They come on top of the capacity.
	newcomers = 128
)

// socketCost sets aside a page for each socket. The kernel charges one for the smallest message and
// never refuses it, and a plant may send thousands before any can be read.
var socketCost = int64(objectCost + pageSize)

// KernelBytes returns what the kernel may take for the sockets at any moment, and what their buffers hold beyond that.
func (p *Pool) KernelBytes() (sockets, buffers int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return int64(len(p.conns)) * socketCost, p.held
}

// SetMargin gives the pool memory that nothing else needs, in which buffers may exceed the limit.
// Under a cap, the sockets themselves come out of it and out of what Fit is told.
func (p *Pool) SetMargin(bytes int64, capped bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.margin, p.capped = bytes, capped
}

// Fit tells the pool how much memory is left for buffers and for more connections. As it runs short
// the limit falls to a quarter, and below zero connections give way. Call it after each garbage collection.
func (p *Pool) Fit(spare int64) {
	p.mu.Lock()
	defer p.mu.Unlock()
	calm := !p.short && p.accepted-p.acceptedAtFit < calmArrivals
	p.short, p.acceptedAtFit = spare < 0, p.accepted
	if p.short && calm && spare >= -blip {
		spare = 0
		headroom.Recount()
	}
	cost := int64(heapCost)
	if p.capped {
		cost += socketCost
	}
	p.limit.Store(int32(min(max(spare, int64(p.largestLimit/4)), int64(p.largestLimit))))
	p.capacity = int(min(max(int64(len(p.conns))+spare/cost, leastCapacity), unlimited))
	p.keepToCapacity()
	p.watch()
}

// mostHeld is what the buffers may hold before some are reset. It and the methods below it need p.mu.
func (p *Pool) mostHeld() int64 {
	margin := p.margin
	if p.capped {
		margin -= int64(len(p.conns)) * socketCost
	}
	return int64(p.limit.Load()) + max(margin, 0)
}

func (p *Pool) keepToCapacity() {
	if len(p.conns) <= p.capacity {
		return
	}
	victims := p.leastDeserving()
	if len(victims) == 0 {
		return
	}
	if p.evictionWarning.Allow(p.now(), warningInterval) {
		p.log.Warn("ending connections for lack of memory; raise memory_limit, and MemoryMax with it",
			"connections", len(p.conns), "room_for", p.capacity)
	}
	for _, c := range victims {
		p.evictions++
		p.reset(c, errEvicted)
	}
	headroom.Recount()
}

// leastDeserving lists who must go: closed connections, then strangers who have had their chance, and, only
// if those who have signed in are too many by themselves, the newest of the addresses that have the most.
func (p *Pool) leastDeserving() []*Conn {
	type candidate struct {
		conn *Conn
		rank int
	}
	byAge := slices.SortedFunc(slices.Values(p.conns), func(a, b *Conn) int { return cmp.Compare(a.number, b.number) })
	var closed, strangers []*Conn
	var settled []candidate
	counts := map[netip.Prefix]int{}
	for _, c := range byAge {
		switch {
		case c.TCPConn == nil:
			closed = append(closed, c)
		case !c.settled.Load():
			strangers = append(strangers, c)
		default:
			network := networkOf(c.RemoteAddr())
			settled = append(settled, candidate{c, counts[network]})
			counts[network]++
		}
	}
	slices.SortFunc(settled, func(a, b candidate) int { return cmp.Or(b.rank-a.rank, cmp.Compare(b.conn.number, a.conn.number)) })
	list := append(append(byAge[:0], closed...), strangers[:max(len(strangers)-newcomers, 0)]...)
	if excess := len(settled) - p.capacity; excess > 0 {
		for _, c := range settled[:excess+evictionBatch] {
			list = append(list, c.conn)
		}
	}
	return list[:min(len(list), len(p.conns)-p.capacity+evictionBatch)]
}

// networkOf is an IPv4 address or an IPv6 /64.
func networkOf(addr net.Addr) netip.Prefix {
	tcp, _ := addr.(*net.TCPAddr)
	ip := tcp.AddrPort().Addr().Unmap()
	network, _ := ip.Prefix(min(ip.BitLen(), 64))
	return network
}

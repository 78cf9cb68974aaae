package engine

import (
	"net/netip"
	"sync"
	"time"
)

// A peer is remembered until at least this many others have been read from, or for
// this long. The time bounds the harm if the address that it asked at goes away.
const (
	rememberedPeers = 16384
	peerLifetime    = 30 * time.Second
)

// peers remembers where each peer's latest datagram arrived. An address alone is
// all that [net.PacketConn] gives back with an answer.
type peers struct {
	mu           sync.Mutex
	newer, older map[netip.AddrPort]arrival
}

type arrival struct {
	local netip.Addr
	link  int32
	at    time.Time
}

func peerKey(a netip.AddrPort) netip.AddrPort {
	return netip.AddrPortFrom(a.Addr().Unmap(), a.Port())
}

func (p *peers) remember(peer netip.AddrPort, a arrival) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if len(p.newer) == rememberedPeers {
		p.newer, p.older = p.older, p.newer
		clear(p.newer)
	}
	if p.newer == nil {
		p.newer = map[netip.AddrPort]arrival{}
	}
	p.newer[peer] = a
}

// find returns the zero arrival for a peer that is not remembered.
func (p *peers) find(peer netip.AddrPort) arrival {
	peer = peerKey(peer)
	p.mu.Lock()
	defer p.mu.Unlock()
	a, found := p.newer[peer]
	if !found {
		a, found = p.older[peer]
	}
	if !found || time.Since(a.at) > peerLifetime {
		return arrival{}
	}
	return a
}

// answer gives m the source and the link at which its peer asked, unless it has
// its own. P may be nil.
func (p *peers) answer(m Message) Message {
	if p == nil || m.Source.IsValid() && m.Interface != 0 {
		return m
	}
	a := p.find(m.Addr)
	if m.Source.IsValid() && m.Source.Unmap() != a.local {
		return m
	}
	m.Source = a.local
	if m.Interface == 0 {
		m.Interface = int(a.link)
	}
	return m
}

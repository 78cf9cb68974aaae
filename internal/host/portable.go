package host

import (
	"fmt"
	"io"
	"net"
	"net/netip"
	"sync"
	"time"
)

const portablePollInterval = 5 * time.Second

// Portable is any operating system, as far as package net describes it. It
// implements [Source] by polling, and knows nothing of routes or neighbours.
type Portable struct{}

// Links implements [Source].
func (Portable) Links() (links []Link, err error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return nil, fmt.Errorf("listing interfaces: %w", err)
	}
	for _, i := range interfaces {
		l := Link{
			Index: i.Index, Name: i.Name, MTU: i.MTU,
			Up: i.Flags&net.FlagUp != 0, Carrier: i.Flags&net.FlagRunning != 0, Loopback: i.Flags&net.FlagLoopback != 0,
		}
		copy(l.MAC[:], i.HardwareAddr)
		addrs, err := i.Addrs()
		if err != nil {
			return nil, fmt.Errorf("listing the addresses of %s: %w", i.Name, err)
		}
		for _, a := range addrs {
			if p, err := netip.ParsePrefix(a.String()); err == nil {
				l.Addrs = append(l.Addrs, p)
			}
		}
		links = append(links, l)
	}
	return links, nil
}

// Watch implements [Source].
func (Portable) Watch(topic Topic, notify func(Change)) (io.Closer, error) {
	p := &poller{stop: make(chan struct{})}
	p.running.Go(func() {
		for topic == Links {
			select {
			case <-time.After(portablePollInterval):
				notify(Change{Topics: Links})
			case <-p.stop:
				return
			}
		}
	})
	return p, nil
}

type poller struct {
	stop    chan struct{}
	running sync.WaitGroup
}

func (p *poller) Close() error {
	close(p.stop)
	p.running.Wait()
	return nil
}

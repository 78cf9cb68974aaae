package memif

import (
	"io"

	"github.com/millrace-io/millrace/internal/host"
)

// Link is a [host.Source] that has one link, named by a socket's path, and never changes.
type Link string

// Links implements [host.Source].
func (l Link) Links() ([]host.Link, error) {
	mac := [6]byte{2, 'm', 'e', 'm', 'i', 'f'} // the source of replies to multicast
	return []host.Link{{Index: 1, Name: string(l), MAC: mac, MTU: MTU, Up: true, Carrier: true, Ethernet: true}}, nil
}

// Watch implements [host.Source].
func (Link) Watch(host.Topic, func(host.Change)) (io.Closer, error) { return io.NopCloser(nil), nil }

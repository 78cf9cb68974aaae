package shm

import (
	"errors"
	"fmt"
	"math/bits"
	"net"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

// A Client is the side that owns the memory.
type Client struct {
	channel
	// ServerName is what the server calls itself.
	ServerName string
	// MaxRings is the most rings that it takes each way, and MaxRingSize their size.
	MaxRings, MaxRingSize int

	regions uint16
}

// Dial greets a server. The caller then adds its memory, and calls Connect. The
// client must be closed.
func Dial(path string) (*Client, error) {
	conn, err := net.DialUnix(Network, nil, &net.UnixAddr{Name: path})
	if err != nil {
		return nil, err
	}
	c := &Client{channel: channel{conn}}
	if err := c.greet(); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Client) greet() error {
	if err := c.conn.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return err
	}
	h, err := expect[*hello](c.channel)
	if err != nil {
		return err
	}
	if h.MinVersion > version || h.MaxVersion < version {
		return fmt.Errorf("the server speaks memif %#x to %#x, and millrace %#x", h.MinVersion, h.MaxVersion, version)
	}
	c.ServerName = unix.ByteSliceToString(h.Name[:])
	c.MaxRings = 1 + int(min(h.MaxToClient, h.MaxToServer, h.MaxRegion))
	c.MaxRingSize = 1 << min(h.MaxLog2Size, MaxLog2Size)
	return c.ask(&initialize{Version: version, Name: ownName()})
}

func (c *Client) ask(b body, fds ...int) error {
	if err := c.send(b, fds...); err != nil {
		return err
	}
	_, err := expect[*ack](c.channel)
	return err
}

// AddRegion maps zeroed memory and shares it. The region outlasts the client.
func (c *Client) AddRegion(size int) (region *mem.Region, index uint16, err error) {
	fd, err := unix.MemfdCreate("millrace-memif", unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, 0, fmt.Errorf("making shared memory: %w", err)
	}
	defer unix.Close(fd)
	if region, err = mem.Map(sharedFile{fd: fd}, size); err != nil {
		return nil, 0, err
	}
	index = c.regions
	c.regions++
	if err := c.ask(&addRegion{index, uint64(len(region.Bytes))}, fd); err != nil {
		return nil, 0, errors.Join(err, region.Close())
	}
	return region, index, nil
}

// A sharedFile gives a mapping the pages of a file, which no peer can shrink.
type sharedFile struct {
	mem.System
	fd int
}

func (f sharedFile) Mmap(_ int, _ int64, length, prot, _ int) ([]byte, error) {
	if err := unix.Ftruncate(f.fd, int64(length)); err != nil {
		return nil, err
	}
	if _, err := unix.FcntlInt(uintptr(f.fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK); err != nil {
		return nil, err
	}
	return unix.Mmap(f.fd, 0, length, prot, unix.MAP_SHARED)
}

// A Place is where a ring lies.
type Place struct {
	Region uint16
	Offset int
}

// AddRing tells the server of a ring. Those of each direction come in order, from 0.
func (c *Client) AddRing(r *Ring, index int, at Place, toServer bool) error {
	m := addRing{Index: uint16(index), Region: at.Region, Offset: uint32(at.Offset), Log2Size: uint8(bits.TrailingZeros(uint(r.Size())))}
	if toServer {
		m.Flags = flagToServer
	}
	return c.ask(&m, r.Interrupt)
}

// Connect ends the handshake. DPDK's server clears the rings' indexes at this
// point, so the client must not use them earlier.
func (c *Client) Connect() error {
	if err := c.send(&connect{ownName()}); err != nil {
		return err
	}
	if _, err := expect[*connected](c.channel); err != nil {
		return err
	}
	return c.conn.SetDeadline(time.Time{})
}

// Close disconnects.
func (c *Client) Close() error { return c.hangUp("closed") }

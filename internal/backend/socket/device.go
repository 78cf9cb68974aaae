// Package socket moves packets through the kernel's sockets, as a
// [backend.Device]: on its own, or as the companion of a bypass back end, to
// which it brings reassembled fragments and local traffic.
//
//	rule -> an endpoint for each family -> a socket for each tile -> the tile's queue
//
// An endpoint's sockets are opened shut, with a filter that admits nothing.
// Steer opens and shuts that filter, and Retire closes the sockets.
package socket

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"reflect"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/socket/mmsg"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/sendring"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

const (
	defaultBuffer = 16 << 20
	maxBuffer     = math.MaxInt32 / 2 // the kernel doubles a request, in an int
)

// Options say how the sockets are used.
type Options struct {
	// Companion puts all sockets on tile 0, which polls them only when they have data.
	Companion bool
	// ReceiveBuffer is the bytes to ask for, for each socket; 0 for 16 MiB.
	ReceiveBuffer int
	// GRO lets the kernel coalesce datagrams. It counts a coalesced run that it
	// drops as one packet, so the count of drops becomes a lower bound.
	GRO bool
}

// A Device is a set of sockets. Its methods may be called while tiles run, and
// from their handlers.
type Device struct {
	cfg     backend.Config
	opts    Options
	granted int
	ipv6    bool
	gso     bool
	queues  []*queue
	senders []*Sender

	// Tiles read these. Each is replaced whole.
	ports atomic.Pointer[portMap]
	links atomic.Pointer[linkTable]

	mu        sync.Mutex
	info      backend.Info
	endpoints map[binding]*endpoint
	leftovers *reader // empties sockets before they close
	lost      uint64  // by sockets that have closed
	watcher   io.Closer
	resources undo.Stack

	linksMu sync.Mutex // orders the updates of links
}

// Open prepares the queues and senders. It takes no traffic until Steer.
func Open(cfg backend.Config, opts Options) (*Device, error) {
	if opts.ReceiveBuffer < 0 {
		return nil, fmt.Errorf("a receive buffer of %d bytes: give a positive size, or 0 for the default", opts.ReceiveBuffer)
	}
	opts.ReceiveBuffer = cmp.Or(opts.ReceiveBuffer, defaultBuffer)
	d := &Device{
		cfg: cfg, opts: opts, endpoints: map[binding]*endpoint{},
		info: backend.Info{Device: cfg.Interface, Netdev: cfg.Interface, Features: map[string]string{}},
	}
	d.publish()
	d.links.Store(&linkTable{})
	for _, step := range []func() error{d.findInterface, d.probe, d.openTiles} {
		if err := step(); err != nil {
			return nil, errors.Join(err, d.Close())
		}
	}
	return d, nil
}

// probe learns what the kernel grants, from a socket that is never bound.
func (d *Device) probe() error {
	if fd, err := unix.Socket(unix.AF_INET6, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0); err == nil {
		d.ipv6 = true
		unix.Close(fd)
	}
	fd, err := d.newSocket(false, unix.SOCK_DGRAM)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	if _, _, err := mmsg.Memory(fd); err != nil {
		d.warn("this kernel does not tell what a socket drops (SO_MEMINFO: %v); use Linux 4.12 or later", err)
	}
	d.gso = unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_SEGMENT, 0) == nil
	if d.opts.GRO = d.opts.GRO && unix.SetsockoptInt(fd, unix.SOL_UDP, unix.UDP_GRO, 1) == nil; d.opts.GRO {
		d.warn("with GRO the kernel counts a dropped run of datagrams as one, so socket_buffer is a lower bound")
	}
	asked := d.opts.ReceiveBuffer
	setBuffer(fd, unix.SO_RCVBUFFORCE, unix.SO_RCVBUF, asked)
	doubled, err := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_RCVBUF)
	if err != nil {
		return fmt.Errorf("reading the size of a receive buffer: %w", err)
	}
	if d.granted = doubled / 2; d.granted < min(asked, maxBuffer) {
		d.warn("the receive buffer is %d bytes rather than %d; run sysctl -w net.core.rmem_max=%d, or grant CAP_NET_ADMIN", d.granted, asked, min(asked, maxBuffer))
	} else if d.granted < asked {
		d.warn("the receive buffer is %d bytes rather than %d: Linux allows no more, whatever net.core.rmem_max says", d.granted, asked)
	}
	d.info.Features["receive_buffer"] = strconv.Itoa(d.granted)
	d.info.Features["gro"] = strconv.FormatBool(d.opts.GRO)
	d.info.Features["gso"] = strconv.FormatBool(d.gso)
	return nil
}

func (d *Device) openTiles() (err error) {
	if d.leftovers, err = d.newReader(); err != nil {
		return err
	}
	for tile := range d.cfg.Tiles {
		if err := d.openSender(); err != nil {
			return err
		}
		if tile > 0 && d.opts.Companion {
			continue
		}
		if err := d.openQueue(); err != nil {
			return err
		}
	}
	return nil
}

// sparse maps memory of which little is ever touched, so it reserves no swap.
type sparse struct{ mem.System }

func (s sparse) Mmap(fd int, offset int64, length, prot, flags int) ([]byte, error) {
	return s.System.Mmap(fd, offset, length, prot, flags|unix.MAP_NORESERVE)
}

// mapFor maps a T that lasts as long as the device.
func mapFor[T any](d *Device) (*T, error) {
	region, err := mem.Map(sparse{}, int(reflect.TypeFor[T]().Size()))
	if err != nil {
		return nil, err
	}
	d.resources.Push(region.Close)
	return mem.At[T](mem.Addr(region.Bytes)), nil
}

func (d *Device) warn(format string, args ...any) {
	if w := fmt.Sprintf(format, args...); !slices.Contains(d.info.Warnings, w) {
		d.info.Warnings = append(d.info.Warnings, w)
	}
}

// Info implements [backend.Device]. Steer may add warnings.
func (d *Device) Info() backend.Info {
	d.mu.Lock()
	defer d.mu.Unlock()
	info := d.info
	info.Features, info.Warnings = maps.Clone(info.Features), slices.Clone(info.Warnings)
	return info
}

// Buffer returns the size of each socket's receive buffer, before the kernel
// doubles it for its own bookkeeping.
func (d *Device) Buffer() (asked, granted int) { return d.opts.ReceiveBuffer, d.granted }

// Queues implements [backend.Device].
func (d *Device) Queues(tile int) []backend.Queue {
	if tile >= len(d.queues) {
		return nil
	}
	return []backend.Queue{d.queues[tile]}
}

// SendRing implements [backend.Device]. Sockets take no whole frames; see Sender.
func (d *Device) SendRing(int) *sendring.Ring { return nil }

// Sender returns a tile's sender.
func (d *Device) Sender(tile int) *Sender { return d.senders[tile] }

// Drops implements [backend.Device]. It includes the packets that were still in
// a socket when it closed, and may be called after Close.
func (d *Device) Drops(total *drop.Counts) {
	d.mu.Lock()
	defer d.mu.Unlock()
	total[drop.SocketBuffer] += d.lost
	for _, e := range d.endpoints {
		for _, s := range e.sockets {
			total[drop.SocketBuffer] += s.dropped()
		}
	}
}

// Close implements [backend.Device].
func (d *Device) Close() error {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.remove(slices.Collect(maps.Values(d.endpoints)))
	return d.resources.Run()
}

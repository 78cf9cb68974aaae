// Package driver sets up a ConnectX port through uverbs, as a [backend.Device].
//
//	flow rules -> RSS queue pairs -> one indirection table -> a WQ and CQ for each tile
//	wire <- a send-only raw-packet queue pair and CQ for each tile
package driver

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/discover"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/internal/uverbs"
	"github.com/millrace-io/millrace/rss"
)

// Options switch the card's optional features.
type Options struct {
	NoMultiPacket     bool
	NoChecksumOffload bool
	NoRelaxedOrdering bool
}

// A Device is an open port.
type Device struct {
	cfg   backend.Config
	opts  Options
	card  *discover.Card
	info  backend.Info
	verbs *uverbs.Context
	pd    uverbs.Handle
	clock *uverbs.Clock
	tiles []*tileQueues

	hashers map[uint64]uverbs.Queue // RSS queue pairs, by the fields they hash
	rules   map[rule]uverbs.Handle
	tag     uint32
	drops   *dropCounter

	// The card may write to memory until its objects are gone, so it goes last.
	objects, memory undo.Stack
}

// Open sets up the port behind cfg.Interface. It takes no traffic until Steer.
// After an error nothing is left behind.
func Open(cfg backend.Config, opts Options) (*Device, error) {
	host, err := discover.Scan(cfg.Kernel)
	if err != nil {
		return nil, err
	}
	card, err := host.Find(cfg.Interface)
	if err != nil {
		return nil, err
	}
	d := &Device{
		cfg: cfg, opts: opts, card: card,
		info:    backend.Info{Device: card.Port.Device, Netdev: card.Physical.Name, Features: map[string]string{}},
		hashers: map[uint64]uverbs.Queue{}, rules: map[rule]uverbs.Handle{},
		// With a tag of our own, the kernel refuses another process's equal
		// rule, where it would otherwise deliver to both.
		tag: 1 + rand.Uint32N(1<<24-1),
	}
	for _, step := range []func() error{d.openContext, d.checkCaps, d.openShared, d.openTiles, d.openRSS} {
		if err := step(); err != nil {
			return nil, errors.Join(fmt.Errorf("%s: %w", card.Port.Device, withFix(err)), d.Close())
		}
	}
	d.openCounters()
	return d, nil
}

func openVerbs(cfg *backend.Config, card *discover.Card) (*uverbs.Context, error) {
	return uverbs.Open(cfg.Kernel, "/dev/infiniband/"+card.Node.Name, card.Node.DeviceNumber, uint8(card.Port.Number))
}

func (d *Device) openContext() (err error) {
	if d.verbs, err = openVerbs(&d.cfg, d.card); err != nil {
		return err
	}
	d.objects.Push(d.verbs.Close)
	// Without O_NONBLOCK the file would miss the poller, and Close would not end its Read.
	err = unix.SetNonblock(d.verbs.AsyncFD, true)
	d.objects.Push(d.watchEvents(os.NewFile(uintptr(d.verbs.AsyncFD), "uverbs events")))
	return err
}

func (d *Device) openShared() (err error) {
	if d.pd, err = d.verbs.AllocPD(); err != nil {
		return err
	}
	d.objects.Push(func() error { return d.verbs.DeallocPD(d.pd) })
	if d.verbs.Clock {
		if d.clock, err = d.verbs.MapClock(); err != nil {
			d.warn("packets get the host's time rather than the card's: %v", err)
		} else {
			d.objects.Push(func() error { return d.verbs.UnmapClock(d.clock) })
		}
	}
	d.info.Features["firmware"] = d.verbs.Firmware
	d.info.Features["min_inline"] = strconv.Itoa(d.verbs.MinInline)
	d.feature("timestamps", d.clock != nil)
	return nil
}

// openRSS makes a queue pair for each kind of hash, as one can hash only one
// family, at one depth.
func (d *Device) openRSS() error {
	size := min(d.verbs.MaxTable, 2048)
	spread, err := rss.NewTable(d.cfg.Tiles, size)
	if err != nil {
		return err
	}
	wqs := make([]uverbs.Handle, size)
	for i, tile := range spread {
		wqs[i] = d.tiles[tile].wq.Handle
	}
	table, err := d.verbs.CreateTable(wqs)
	if err != nil {
		return err
	}
	d.objects.Push(func() error { return d.verbs.DestroyTable(table) })
	for _, fields := range []uint64{uverbs.HashUDP, 0} {
		if err := d.openHashers(table, fields); err != nil {
			return err
		}
	}
	if d.verbs.GRE {
		if err := d.openHashers(table, innerHash); err != nil {
			d.warn("GRE is spread by its outer addresses only: %v", err)
		}
	}
	d.feature("gre_offload", d.seesInsideGRE())
	return nil
}

// openHashers makes the queue pairs of both families, or of neither.
func (d *Device) openHashers(table uverbs.Handle, fields uint64) error {
	v4, err := d.verbs.CreateRSS(d.pd, table, &d.cfg.Key, fields|uverbs.HashIPv4)
	if err != nil {
		return err
	}
	v6, err := d.verbs.CreateRSS(d.pd, table, &d.cfg.Key, fields|uverbs.HashIPv6)
	if err != nil {
		return errors.Join(err, d.verbs.DestroyQP(v4))
	}
	d.hashers[fields|uverbs.HashIPv4], d.hashers[fields|uverbs.HashIPv6] = v4, v6
	d.objects.Push(func() error { return errors.Join(d.verbs.DestroyQP(v6), d.verbs.DestroyQP(v4)) })
	return nil
}

func (d *Device) seesInsideGRE() bool {
	_, ok := d.hashers[innerHash|uverbs.HashIPv4]
	return ok
}

func (d *Device) feature(name string, on bool) { d.info.Features[name] = strconv.FormatBool(on) }

func (d *Device) warn(format string, err error) {
	d.info.Warnings = append(d.info.Warnings, fmt.Sprintf(format, err))
}

// Info implements [backend.Device].
func (d *Device) Info() backend.Info { return d.info }

// Queues implements [backend.Device].
func (d *Device) Queues(tile int) []backend.Queue { return []backend.Queue{d.tiles[tile].rx} }

// SendRing implements [backend.Device].
func (d *Device) SendRing(tile int) *backend.SendRing { return d.tiles[tile].send }

// Close implements [backend.Device].
func (d *Device) Close() error {
	err := d.removeRules(nil)
	clear(d.rules) // any that are left go with the context
	return errors.Join(err, d.objects.Run(), d.memory.Run())
}

package softnic_test

import (
	"encoding/binary"
	"errors"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/hw/mmio"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/undo"
	"github.com/millrace-io/millrace/rss"
)

var be, le = binary.BigEndian, binary.LittleEndian

const depth, room = 4, 2048

// A tamperer changes the next ioctl on its way to the card.
type tamperer struct {
	sys.Kernel
	change func(request []byte)
}

func (k *tamperer) Ioctl(fd int, request uint, arg []byte) error {
	if change := k.change; change != nil {
		k.change = nil
		change(arg)
	}
	return k.Kernel.Ioctl(fd, request, arg)
}

// A queue is a ring in one page and its doorbell record in the next.
type queue struct {
	uverbs.Queue
	uverbs.Ring
	entries, record []byte
}

// A rig is a driver worked by hand, so that it can make mistakes.
type rig struct {
	*uverbs.Context
	tamperer
	t     *testing.T
	card  *softnic.Card
	undo  undo.Stack
	sent  atomic.Int64
	pd    uverbs.Handle
	uar   *uverbs.UAR
	table uverbs.Handle
	rss   uverbs.Queue

	counters           uverbs.CounterSet // with DEVX
	firstRule          uverbs.Handle
	frames             *mem.Region
	lkey               uint32
	rxCQ, txCQ, rq, sq queue
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func newRig(t *testing.T, cfg softnic.Config) *rig {
	b := &rig{t: t}
	cfg.Transmit = func([]byte) { b.sent.Add(1) }
	b.card = softnic.New(cfg)
	b.Kernel = b.card.Kernel()
	t.Cleanup(func() {
		if err := errors.Join(b.undo.Run(), b.card.Close()); err != nil {
			t.Error(err)
		}
	})
	b.Context = testutil.Must(uverbs.Open(&b.tamperer, "/dev/infiniband/uverbs0", 0, 1, cfg.DEVX))
	b.undo.Push(func() error { return errors.Join(unix.Close(b.AsyncFD), b.Context.Close()) })
	if cfg.DEVX {
		b.counters = testutil.Must(b.AllocCounters())
		b.undo.Push(func() error { return b.FreeCounters(b.counters) })
	}
	b.pd = testutil.Must(b.AllocPD())
	b.undo.Push(func() error { return b.DeallocPD(b.pd) })
	b.uar = testutil.Must(b.AllocUAR())
	b.undo.Push(func() error { return b.FreeUAR(b.uar) })
	b.frames = b.memory(depth * room)
	mr, lkey, err := b.Register(b.pd, b.frames.Bytes, false)
	check(err)
	b.lkey = lkey
	b.undo.Push(func() error { return b.Deregister(mr) })
	for _, cq := range []*queue{&b.rxCQ, &b.txCQ} {
		*cq = b.ring()
		for i := range depth {
			cq.entries[64*i+63] = 0xf0
		}
		cq.Queue = testutil.Must(b.CreateCQ(cq.Ring, b.uar, uverbs.NoChannel, 0, false))
		b.undo.Push(func() error { return b.DestroyCQ(cq.Queue) })
	}
	b.rq, b.sq = b.ring(), b.ring()
	b.rq.Queue = testutil.Must(b.CreateWQ(b.rq.Ring, b.pd, b.rxCQ.Queue, false))
	b.undo.Push(func() error { return b.DestroyWQ(b.rq.Queue) })
	b.sq.Queue = testutil.Must(b.CreateSendQP(b.sq.Ring, b.pd, b.txCQ.Queue, b.uar))
	b.undo.Push(func() error { return b.DestroyQP(b.sq.Queue) })
	check(errors.Join(b.ModifyWQ(b.rq.Queue, 0, 1), b.StartQP(b.sq.Queue)))
	for i := range depth {
		copy(b.rq.entries[16*i:], b.segment(room, i*room))
	}
	be.PutUint32(b.rq.record, depth)
	b.table = testutil.Must(b.CreateTable([]uverbs.Handle{b.rq.Handle}))
	b.undo.Push(func() error { return b.DestroyTable(b.table) })
	b.rss = b.rssQP()
	b.firstRule = testutil.Must(b.CreateFlow(b.rss, anyUDP, 0, 1))
	b.undo.Push(func() error { return b.DestroyFlow(b.firstRule) })
	return b
}

var anyUDP = uverbs.Match{}.UDP(0)

func (b *rig) memory(size int) *mem.Region {
	region := testutil.Must(mem.Map(b.Kernel, size))
	b.undo.Push(region.Close)
	return region
}

func (b *rig) ring() queue {
	page := os.Getpagesize()
	m := b.memory(2 * page).Bytes
	return queue{Ring: uverbs.Ring{Entries: mem.Addr(m), Size: depth, Record: mem.Addr(m[page:])}, entries: m[:page], record: m[page:]}
}

func (b *rig) rssQP() uverbs.Queue {
	q := testutil.Must(b.CreateRSS(b.pd, b.table, &rss.Key{1}, uverbs.HashIPv4|uverbs.HashInner, false))
	b.undo.Push(func() error { return b.DestroyQP(q) })
	return q
}

func (b *rig) rule(q uverbs.Queue, m uverbs.Match, tag uint32) error {
	handle, err := b.CreateFlow(q, m, 0, tag)
	if err == nil {
		b.undo.Push(func() error { return b.DestroyFlow(handle) })
	}
	return err
}

func (b *rig) segment(length, offset int) []byte {
	return be.AppendUint64(be.AppendUint32(be.AppendUint32(nil, uint32(length)), b.lkey), uint64(mem.Addr(b.frames.Bytes))+uint64(offset))
}

func (b *rig) receive(n int) (last softnic.Fate) {
	for range n {
		last = b.card.Receive(testframe.Spec{}.Build())
	}
	return last
}

// entry returns the first send entry, with one frame of 60 bytes.
func (b *rig) entry() []byte {
	e := b.sq.entries[:64]
	clear(e)
	be.PutUint64(e, 0x0a<<32|uint64(b.sq.Number)<<8|3)
	e[11] = 8
	copy(e[32:], b.segment(60, 0))
	return e
}

func (b *rig) ringBell(q queue, word int, record uint32, register uintptr, bell []byte) {
	mmio.Ring(&mem.At[[2]uint32](q.Record)[word], le.Uint32(be.AppendUint32(nil, record)), b.uar.Addr()+register, le.Uint64(bell))
}

func (b *rig) send() { b.ringBell(b.sq, 1, 1, 0x800, b.sq.entries) }

func (b *rig) arm(request, record uint32) {
	b.ringBell(b.rxCQ, 1, record, 0x20, be.AppendUint32(be.AppendUint32(nil, request), b.rxCQ.Number))
}

// completion waits for the nth entry of the first lap.
func (b *rig) completion(cq queue, n int) []byte {
	testutil.Eventually(b.t, "a completion", func() bool { return mmio.Owned(cq.Entries+64*uintptr(n), 1, 0) == 1 })
	return cq.entries[64*n:][:64]
}

func (b *rig) expectFault(text string) {
	b.t.Helper()
	testutil.Eventually(b.t, "a fault", func() bool { return len(b.card.Faults()) > 0 })
	if faults := b.card.TakeFaults(); !strings.Contains(faults[0], text) {
		b.t.Errorf("faults %q, want %q", faults, text)
	}
}

// attr returns an attribute of an ioctl. INVOKE_WRITE's are the command, then the core's input.
func attr(request []byte, n int) []byte { return request[24+16*n:][:16] }

func input(request []byte, n int) []byte {
	a := attr(request, n)
	return mem.Slice[byte](uintptr(le.Uint64(a[8:])), int(le.Uint16(a[2:])))
}

func second[T any](_ T, err error) error { return err }

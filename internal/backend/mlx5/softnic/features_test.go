package softnic_test

import (
	"bytes"
	"errors"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/rss"
)

func TestWrongUsesOfFeaturesAreRefused(t *testing.T) {
	devx := softnic.Config{DEVX: true}
	compressed := func(b *rig) error { return second(b.CreateCQ(b.ring().Ring, b.uar, uverbs.NoChannel, 0, true)) }
	striding := func(b *rig) error { return second(b.CreateWQ(b.ring().Ring, b.pd, b.rxCQ.Queue, true)) }
	alloc := func(b *rig) error { return second(b.AllocCounters()) }
	attach := func(b *rig) error { return b.AttachCounters(b.rq.Queue, b.counters) }
	query := func(b *rig) error { return second(b.OutOfBuffer(b.counters)) }
	for fault, c := range map[string]struct {
		cfg    softnic.Config
		errno  unix.Errno
		do     func(*rig) error
		change func(request []byte)
	}{
		"does not compress":    {softnic.Config{NoCompression: true}, unix.EOPNOTSUPP, compressed, nil},
		"compression format 3": {devx, unix.EINVAL, compressed, func(r []byte) { input(r, 3)[21] = 3 }},
		"comp_mask 0x1":        {softnic.Config{NoStriding: true}, unix.EOPNOTSUPP, striding, nil},
		"of 2^14 bytes":        {devx, unix.EINVAL, striding, func(r []byte) { input(r, 3)[36] = 14 }},
		"entries of 2^4":       {devx, unix.EINVAL, striding, func(r []byte) { input(r, 3)[20] = 4 }},
		"has no method":        {softnic.Config{}, unix.EPROTONOSUPPORT, alloc, nil},
		"opcode 0x772":         {devx, unix.EINVAL, alloc, func(r []byte) { input(r, 1)[1]++ }},
		"too short":            {devx, unix.EREMOTEIO, attach, func(r []byte) { attr(r, 1)[2] = 0 }},
		"not the handle's":     {devx, unix.EINVAL, attach, func(r []byte) { input(r, 1)[11]++ }},
		"changes more":         {devx, unix.EREMOTEIO, attach, func(r []byte) { input(r, 1)[23] |= 2 }},
		"not this context's":   {devx, unix.EREMOTEIO, attach, func(r []byte) { input(r, 1)[44]++ }},
		"not ready":            {devx, unix.EREMOTEIO, attach, func(r []byte) { input(r, 1)[8] = 0 }},
		"set 9 is not":         {devx, unix.EINVAL, query, func(r []byte) { input(r, 1)[31] = 9 }},
		"counter is in use": {devx, unix.EBUSY, func(b *rig) error {
			check(attach(b))
			return b.FreeCounters(b.counters)
		}, nil},
		"without DEVX": {devx, unix.EINVAL, func(b *rig) error {
			c := testutil.Must(uverbs.Open(b.card.Kernel(), "/dev/infiniband/uverbs0", 0, 1, false))
			return errors.Join(second(c.AllocCounters()), unix.Close(c.AsyncFD), c.Close())
		}, nil},
	} {
		t.Run(fault, func(t *testing.T) {
			b := newRig(t, c.cfg)
			b.change = c.change
			if err := c.do(b); !errors.Is(err, c.errno) {
				t.Fatalf("got %v, want %v", err, c.errno)
			}
			b.expectFault(fault)
		})
	}
}

func TestAResetDetachesCounters(t *testing.T) {
	b := newRig(t, softnic.Config{DEVX: true})
	check(b.AttachCounters(b.rq.Queue, b.counters))
	b.receive(depth + 3)
	clear(b.rq.record)
	check(errors.Join(b.ModifyWQ(b.rq.Queue, uverbs.WQReady, uverbs.WQReset), b.ModifyWQ(b.rq.Queue, uverbs.WQReset, uverbs.WQReady)))
	if fate, n := b.receive(5), testutil.Must(b.OutOfBuffer(b.counters)); fate != softnic.Dropped || n != 3 {
		t.Errorf("the last frame was %v, and the set reads %d", fate, n)
	}
}

// featureQueue steers the rig's frames to a new queue, all of whose segments are alike.
func (b *rig) featureQueue(compressed, striding bool, segment []byte) (cq queue) {
	cq, rq := b.ring(), b.ring()
	cq.Size, rq.Size = 32, 32
	for i := range cq.Size {
		cq.entries[64*i+63] = 0xf0
		copy(rq.entries[16*i:], segment)
	}
	cq.Queue = testutil.Must(b.CreateCQ(cq.Ring, b.uar, uverbs.NoChannel, 0, compressed))
	b.undo.Push(func() error { return b.DestroyCQ(cq.Queue) })
	rq.Queue = testutil.Must(b.CreateWQ(rq.Ring, b.pd, cq.Queue, striding))
	b.undo.Push(func() error { return b.DestroyWQ(rq.Queue) })
	check(b.ModifyWQ(rq.Queue, uverbs.WQReset, uverbs.WQReady))
	be.PutUint32(rq.record, 32)
	table := testutil.Must(b.CreateTable([]uverbs.Handle{rq.Handle}))
	b.undo.Push(func() error { return b.DestroyTable(table) })
	rssQP := testutil.Must(b.CreateRSS(b.pd, table, &rss.Key{1}, uverbs.HashIPv4, false))
	b.undo.Push(func() error { return b.DestroyQP(rssQP) })
	check(b.DestroyFlow(b.firstRule))
	b.firstRule = testutil.Must(b.CreateFlow(b.rss, anyUDP, 1, 1))
	check(b.rule(rssQP, anyUDP, 1))
	return cq
}

func TestABlockLiesWhereTheKernelReadsIt(t *testing.T) {
	b := newRig(t, softnic.Config{BlockSizes: []int{17, 1}})
	cq := b.featureQueue(true, false, b.segment(room, 0))
	b.receive(18)
	if title, next := b.completion(cq, 0), b.completion(cq, 17); title[63] != 0x2c || be.Uint32(title[44:]) != 17 || next[63] != 0x20 || be.Uint16(next[60:]) != 17 {
		t.Errorf("title %x, and then %x", title, next)
	}
	for slot := 1; slot < 17; slot++ {
		want := append(make([]byte, 63), 0xf0)
		copy(want, bytes.Repeat([]byte{7: 60}, map[int]int{1: 8, 8: 8, 16: 1}[slot]))
		if got := cq.entries[64*slot:][:64]; !bytes.Equal(got, want) {
			t.Errorf("slot %d holds %x", slot, got)
		}
	}
}

func TestAStridingBufferMustHoldItsStrides(t *testing.T) {
	b := newRig(t, softnic.Config{})
	cq := b.featureQueue(false, true, b.segment(room, 0))
	b.receive(1)
	if b.expectFault("for 512 strides of 256"); b.completion(cq, 0)[63]>>4 != 14 {
		t.Errorf("completion %x", b.completion(cq, 0))
	}
}

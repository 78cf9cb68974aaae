package softnic_test

import (
	"errors"
	"net/netip"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/rss"
)

func TestWrongCommandsAreRefused(t *testing.T) {
	allocPD := func(b *rig) error { return second(b.AllocPD()) }
	newRule := func(b *rig) error { return b.rule(b.rss, uverbs.Match{}.UDP(1), 1) }
	newCQ := func(b *rig) error { return second(b.CreateCQ(b.ring().Ring, b.uar, uverbs.NoChannel, 0, false)) }
	for fault, c := range map[string]struct {
		errno  unix.Errno
		do     func(*rig) error
		change func(request []byte)
	}{
		"reserved header":    {unix.EPROTONOSUPPORT, allocPD, func(r []byte) { r[8] = 1 }},
		"length disagrees":   {unix.EINVAL, allocPD, func(r []byte) { r[6]-- }},
		"driver 2":           {unix.EINVAL, allocPD, func(r []byte) { r[16] = 2 }},
		"unknown attribute":  {unix.EPROTONOSUPPORT, allocPD, func(r []byte) { attr(r, 1)[0] = 9 }},
		"too short":          {unix.ENOSPC, allocPD, func(r []byte) { attr(r, 1)[2] = 4 }},
		"needs a pointer":    {unix.EFAULT, allocPD, func(r []byte) { attr(r, 1)[2] = 16 }},
		"no handle":          {unix.ENOENT, func(b *rig) error { return b.DeallocPD(b.pd) }, func(r []byte) { le.PutUint64(attr(r, 1)[8:], 0xc000012340) }},
		"no completion chan": {unix.EBADF, newCQ, func(r []byte) { clear(input(r, 1)[24:]) }},
		"reserved fields":    {unix.EINVAL, newCQ, func(r []byte) { input(r, 3)[28] = 1 }},
		"not this context's": {unix.EINVAL, newCQ, func(r []byte) { input(r, 3)[24]++ }},
		"not mapped":         {unix.EFAULT, newCQ, func(r []byte) { le.PutUint32(input(r, 1)[16:], 1<<20) }},
		"outside its mask":   {unix.EINVAL, newRule, func(r []byte) { input(r, 1)[34] = 1 }},
		"priority 16":        {unix.ENOMEM, newRule, func(r []byte) { input(r, 1)[14] = 16 }},
		"two IP protocols": {errno: unix.EINVAL, do: func(b *rig) error {
			return b.rule(b.rss, uverbs.Match{}.IP(false, netip.Prefix{}, netip.Addr{}, 47).UDP(1), 1)
		}},
		"another tag":       {errno: unix.EEXIST, do: func(b *rig) error { return b.rule(b.rss, anyUDP, 2) }},
		"PD is in use":      {errno: unix.EBUSY, do: func(b *rig) error { return b.DeallocPD(b.pd) }},
		"WQ is in use":      {errno: unix.EBUSY, do: func(b *rig) error { return b.DestroyWQ(b.rq.Queue) }},
		"is no CQ":          {errno: unix.EINVAL, do: func(b *rig) error { return b.DestroyCQ(b.rq.Queue) }},
		"from state 3 to 1": {errno: unix.EINVAL, do: func(b *rig) error { return b.StartQP(b.sq.Queue) }},
		"from state 0 to 1": {errno: unix.EINVAL, do: func(b *rig) error { return b.ModifyWQ(b.rq.Queue, 0, 1) }},
		"over fields": {errno: unix.EINVAL, do: func(b *rig) error {
			return second(b.CreateRSS(b.pd, b.table, &rss.Key{}, uverbs.HashIPv4|uverbs.HashIPv6, false))
		}},
	} {
		t.Run(fault, func(t *testing.T) {
			b := newRig(t, softnic.Config{})
			b.change = c.change
			if err := c.do(b); !errors.Is(err, c.errno) {
				t.Fatalf("got %v, want %v", err, c.errno)
			}
			b.expectFault(fault)
		})
	}
}

func TestWrongSendEntriesGetErrorCompletions(t *testing.T) {
	for name, c := range map[string]struct {
		cfg      softnic.Config
		change   func(e []byte)
		syndrome byte
		fault    string
	}{
		"empty segment":  {softnic.Config{}, func(e []byte) { clear(e[32:36]) }, 4, "0 bytes"},
		"key":            {softnic.Config{}, func(e []byte) { e[39]++ }, 4, "outside registered"},
		"range":          {softnic.Config{}, func(e []byte) { e[33] = 2 }, 4, "outside registered"},
		"size":           {softnic.Config{}, func(e []byte) { e[7] = 5 }, 2, "does not cover"},
		"opcode":         {softnic.Config{NoMultiPacket: true}, func(e []byte) { e[3] = 0x29 }, 2, "opcode"},
		"reserved":       {softnic.Config{}, func(e []byte) { e[24] = 1 }, 2, "reserved bits"},
		"checksums":      {softnic.Config{NoChecksums: true}, func(e []byte) { e[20] = 0x40 }, 2, "checksums"},
		"inline header":  {softnic.Config{InlineL2: true}, func([]byte) {}, 2, "Ethernet header inline"},
		"beyond the MTU": {softnic.Config{}, func(e []byte) { be.PutUint32(e[32:], 1515) }, 1, "MTU"},
	} {
		t.Run(name, func(t *testing.T) {
			b := newRig(t, c.cfg)
			c.change(b.entry())
			b.send()
			if e := b.completion(b.txCQ, 0); e[63]>>4 != 13 || e[55] != c.syndrome || b.sent.Load() != 0 {
				t.Errorf("completion %x", e)
			}
			b.expectFault(c.fault)
		})
	}
}

func TestMisuseIsAFault(t *testing.T) {
	for fault, do := range map[string]func(b *rig){
		"outside registered": func(b *rig) { b.rq.entries[7]++; b.receive(1) },
		"claims 5 entries":   func(b *rig) { be.PutUint32(b.rq.record, depth+1); b.receive(1) },
		"of 0 written":       func(b *rig) { be.PutUint32(b.rxCQ.record, 1); b.receive(1) },
		"overran":            func(b *rig) { b.receive(depth); be.PutUint32(b.rq.record, depth+1); b.receive(1) },
		"sequence number 1":  func(b *rig) { b.arm(1<<28, 1<<28) },
		"its record holds":   func(b *rig) { b.receive(1); b.arm(1, 0) },
		"not yet written":    func(b *rig) { b.arm(1, 1) },
		"claims 5 blocks":    func(b *rig) { b.ringBell(b.sq, 1, depth+1, 0x800, b.entry()) },
		"does not cover":     func(b *rig) { b.ringBell(b.sq, 1, 0, 0x800, b.entry()) },
		"not on its page":    func(b *rig) { b.entry()[4]++; b.send() },
		"pseudo-header":      func(b *rig) { b.entry()[20] = 0xc0; b.send() },
		"not marked invalid": func(b *rig) {
			check(b.DestroyCQ(testutil.Must(b.CreateCQ(b.ring().Ring, b.uar, uverbs.NoChannel, 0, false))))
		},
		"delivered twice": func(b *rig) {
			check(b.rule(b.rssQP(), anyUDP, 1))
			b.receive(1)
			b.completion(b.rxCQ, 1)
		},
		"still registered": func(b *rig) {
			region := testutil.Must(mem.Map(b.Kernel, 1))
			mr, _, err := b.Register(b.pd, region.Bytes, false)
			check(errors.Join(err, region.Close(), b.Deregister(mr)))
		},
	} {
		t.Run(fault, func(t *testing.T) {
			b := newRig(t, softnic.Config{})
			do(b)
			b.expectFault(fault)
		})
	}
}

func TestAMappingKeepsTheContextAlive(t *testing.T) {
	card := softnic.New(softnic.Config{})
	verbs := testutil.Must(uverbs.Open(card.Kernel(), "/dev/infiniband/uverbs0", 0, 1, false))
	clock := testutil.Must(verbs.MapClock())
	testutil.Must(verbs.AllocPD())
	check(verbs.Close())
	err := card.Close()
	for _, want := range []string{"a mapping keeps the context", "leaked objects (1 PD)", "leaked mappings: 1", "leaked event descriptors: 1"} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
	check(errors.Join(verbs.UnmapClock(clock), unix.Close(verbs.AsyncFD)))
}

func TestAReceiveQueueCanBeReset(t *testing.T) {
	b := newRig(t, softnic.Config{})
	b.receive(1)
	b.card.FailReceiveQueue(0)
	if e := b.completion(b.rxCQ, depth-1); e[63]>>4 != 14 || e[55] != 5 || b.receive(1) != softnic.Dropped {
		t.Fatalf("the last entry came back as %x", e)
	}
	if err := b.ModifyWQ(b.rq.Queue, 1, 0); !errors.Is(err, unix.EINVAL) {
		t.Errorf("from the wrong state: %v", err)
	}
	check(b.ModifyWQ(b.rq.Queue, 2, 0))
	if b.ModifyWQ(b.rq.Queue, 0, 1) == nil {
		t.Error("it started with a stale record")
	}
	b.expectFault("record is not 0")
	clear(b.rq.record)
	check(b.ModifyWQ(b.rq.Queue, 0, 1))
	be.PutUint32(b.rxCQ.record, depth)
	be.PutUint32(b.rq.record, depth)
	if fate, e := b.receive(1), b.rxCQ.entries[:64]; fate != softnic.Queued || e[63] != 0x21 || be.Uint16(e[60:]) != 0 {
		t.Errorf("after the reset: %v, %x", fate, e)
	}
}

func TestASendQueueCanBeReset(t *testing.T) {
	b := newRig(t, softnic.Config{})
	b.card.FailSendQueue(0)
	b.entry()
	b.send()
	if e := b.completion(b.txCQ, 0); e[63]>>4 != 13 {
		t.Fatalf("completion %x", e)
	}
	// Package uverbs has neither command, so they are made from others.
	toReset := func() {
		b.change = func(r []byte) { in := input(r, 1); in[96], in[68] = 0, 1 }
		_ = b.StartQP(b.sq.Queue) // the faults tell how it went
	}
	toReset()
	b.expectFault("QUERY_QP")
	response := b.memory(128).Bytes
	b.change = func(r []byte) {
		attr(r, 0)[8], attr(r, 2)[2] = 25, 128
		le.PutUint64(attr(r, 2)[8:], uint64(mem.Addr(response)))
	}
	if check(b.DestroyQP(b.sq.Queue)); response[108] != 3 {
		t.Errorf("QUERY_QP gave state %d", response[108])
	}
	toReset()
	b.expectFault("from state 0 to 2") // the rest of StartQP
	clear(b.sq.record)
	check(b.StartQP(b.sq.Queue))
	b.send()
	if e := b.completion(b.txCQ, 1); e[63]>>4 != 0 || b.sent.Load() != 1 {
		t.Errorf("after the reset: %x", e)
	}
}

func TestAMultiPacketEntryMixesInlineAndPointers(t *testing.T) {
	b := newRig(t, softnic.Config{})
	e := b.entry()[:128]
	e[3], e[7] = 0x29, 7
	be.PutUint32(e[48:], 1<<31|42)
	copy(e[96:], b.segment(100, room))
	b.ringBell(b.sq, 1, 2, 0x800, e)
	testutil.Eventually(t, "three frames", func() bool { return b.sent.Load() == 3 })
}

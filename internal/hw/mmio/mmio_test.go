package mmio

import (
	"math/rand/v2"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
)

func page(t *testing.T) []byte {
	b, err := unix.Mmap(-1, 0, 4096, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = unix.Munmap(b) })
	return b
}

func TestStoresHaveTheirWidth(t *testing.T) {
	b := page(t)
	words := mem.Cast[uint32](b)[:8]
	for i := range words {
		words[i] = 9
	}
	Publish(&words[0], 0x80000001)
	Ring(&words[2], 2, mem.Addr(b[16:]), 4<<32|3)
	if got := [8]uint32(words); got != [8]uint32{0x80000001, 9, 2, 9, 3, 4, 9, 9} {
		t.Errorf("memory holds %x", got)
	}
}

func TestOwnedStopsAtTheFirstThatIsNot(t *testing.T) {
	b, random := page(t), rand.New(rand.NewPCG(9, 10))
	for range 5000 {
		owner, n, owned := random.Uint32N(2), random.IntN(65), random.IntN(65)
		for i := range 64 {
			opcode, low := random.Uint32N(15), random.Uint32N(8)<<1|owner
			if i == owned && random.IntN(2) == 0 {
				opcode = 15
			} else if i == owned {
				low ^= 1
			}
			b[64*i+63] = byte(opcode<<4 | low)
		}
		if got := Owned(mem.Addr(b), n, owner); got != min(n, owned) {
			t.Fatalf("got %d of %d, want %d", got, n, owned)
		}
	}
}

func TestPrefetchNeitherFaultsNorWrites(t *testing.T) {
	b := page(t)
	addrs := [...]uintptr{0, mem.Addr(b), 1 << 46}
	before := addrs
	Prefetch(nil)
	if Prefetch(addrs[:]); addrs != before || b[0] != 0 {
		t.Errorf("addresses %x became %x", before, addrs)
	}
}

// Runs of plain received packets have a path of their own.
func TestOwnedChecksEveryEntryOfARun(t *testing.T) {
	const entries, received = 25, 2 << 4
	b := page(t)
	for owner := range byte(2) {
		for owned := range entries + 1 {
			for i := range 64 {
				b[64*i+63] = received | owner
			}
			b[64*owned+63] ^= 1
			for n := range entries {
				if got := Owned(mem.Addr(b), n, uint32(owner)); got != min(n, owned) {
					t.Fatalf("got %d of %d, want %d", got, n, min(n, owned))
				}
			}
		}
	}
}

// A fault at the record shows whether the doorbell had been rung before it.
func TestRingStoresTheRecordFirst(t *testing.T) {
	register := page(t)
	defer func() {
		if recover() == nil || register[0] != 0 {
			t.Error("the doorbell rang before its record was stored")
		}
	}()
	Ring(nil, 1, mem.Addr(register), 1)
}

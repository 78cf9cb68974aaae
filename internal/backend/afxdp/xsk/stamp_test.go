package xsk

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
)

func TestOnlyAFreshStampIsBelieved(t *testing.T) {
	const key, tai = 0x1234567, 1 << 60
	region, err := mem.Map(mem.System{}, largeChunk)
	testutil.Check(t, err)
	pool := mem.NewPool(region, largeChunk, 1, 0)
	defer pool.Close()
	q := &RX{rx: handRing[unix.XDPDesc](), base: pool.Frame(0)}
	q.rx.at(0).Addr = headroom
	written := mem.At[stamp](q.base + headroom - stampSize)

	*written = stamp{tai, tai ^ key}
	if got := q.takeStamp(key); got != tai {
		t.Errorf("a stamp reads %d", got)
	}
	if got := q.UnixNano(q.takeStamp(key)); got != backend.NoTime {
		t.Errorf("the buffer's next frame has the time %d", got)
	}
	*written = stamp{tai, tai}
	if got := q.UnixNano(q.takeStamp(key)); got != backend.NoTime {
		t.Errorf("other bytes give the time %d", got)
	}
}

//go:build vm

package parity

import (
	"errors"
	"fmt"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/backend/mlx5/softnic"
	"github.com/millrace-io/millrace/internal/backend/mlx5/sys"
	"github.com/millrace-io/millrace/internal/backend/mlx5/uverbs"
	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/testutil"
	"github.com/millrace-io/millrace/rss"
)

// A side is one of the two kernels, and the answers that it has given.
type side struct {
	sys.Kernel
	t       *testing.T
	card    *softnic.Card // nil for the real kernel
	link    string
	answers map[string]string
	// intercept, if set, stands in for each ioctl.
	intercept func(fd int, arg []byte) error
}

func realSide(t *testing.T) *side {
	return &side{Kernel: sys.Linux{}, t: t, link: testutil.HostLink, answers: map[string]string{}}
}

func softSide(t *testing.T, cfg softnic.Config) *side {
	card := softnic.New(cfg)
	t.Cleanup(func() { _ = card.Close() }) // it lists our mistakes, which are deliberate
	return &side{Kernel: card.Kernel(), t: t, card: card, link: card.Interface(), answers: map[string]string{}}
}

func (s *side) Ioctl(fd int, number uint, arg []byte) error {
	if s.intercept != nil {
		return s.intercept(fd, arg)
	}
	return s.Kernel.Ioctl(fd, number, arg)
}

func outcome(err error) string {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return unix.ErrnoName(errno)
	} else if err != nil {
		return err.Error()
	}
	return "ok"
}

func (s *side) record(question, answer string) {
	if _, ok := s.answers[question]; ok {
		s.t.Fatalf("%q was asked twice", question)
	}
	s.answers[question] = answer
}

func (s *side) note(question string, err error) { s.record(question, outcome(err)) }

func errorOf[T any](_ T, err error) error { return err }

// limited runs f as the host of such a software NIC would.
func (s *side) limited(cfg softnic.Config, f func(*side)) {
	if s.card != nil {
		other := softSide(s.t, cfg)
		other.answers = s.answers
		f(other)
		return
	}
	dropped := uint32(1<<unix.CAP_NET_RAW | 1<<unix.CAP_NET_ADMIN)
	if cfg.Memlock != 0 {
		var old unix.Rlimit
		dropped = 1 << unix.CAP_IPC_LOCK
		testutil.Check(s.t, unix.Getrlimit(unix.RLIMIT_MEMLOCK, &old))
		testutil.Check(s.t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &unix.Rlimit{Cur: uint64(max(cfg.Memlock, 0)), Max: old.Max}))
		defer func() { testutil.Check(s.t, unix.Setrlimit(unix.RLIMIT_MEMLOCK, &old)) }()
	}
	runtime.LockOSThread() // capabilities belong to a thread
	defer runtime.UnlockOSThread()
	header, all := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, [2]unix.CapUserData{}
	testutil.Check(s.t, unix.Capget(&header, &all[0]))
	fewer := all
	fewer[0].Effective &^= dropped
	testutil.Check(s.t, unix.Capset(&header, &fewer[0]))
	defer func() { testutil.Check(s.t, unix.Capset(&header, &all[0])) }()
	f(s)
}

const (
	node     = "/dev/infiniband/uverbs0"
	pageSize = 4096
	ringSize = 64
)

// A fixture is a context with objects to build on. Handle 0 is its domain.
type fixture struct {
	*side
	*uverbs.Context
	fd     int
	memory []byte
	pd     uverbs.Handle
	uar    *uverbs.UAR
	cq, wq uverbs.Queue
	table  uverbs.Handle
	rssQP  uverbs.Queue
}

// withContext gives f a fixture that has only its domain and its UAR.
func (s *side) withContext(f func(*fixture)) {
	x := &fixture{side: s, memory: testutil.Must(s.Mmap(-1, 0, 64*pageSize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))}
	s.intercept = func(fd int, arg []byte) error {
		x.fd = fd
		return s.Kernel.Ioctl(fd, verbsIoctl, arg)
	}
	x.Context = testutil.Must(uverbs.Open(s, node, 0, 1, false))
	s.intercept = nil
	x.pd, x.uar = testutil.Must(x.AllocPD()), testutil.Must(x.AllocUAR())
	f(x)
	_ = x.FreeUAR(x.uar) // this unmaps it, at least, so that closing frees all the rest
	testutil.Check(s.t, errors.Join(unix.Close(x.AsyncFD), x.Context.Close(), s.Munmap(x.memory)))
}

// withQueues gives f a whole fixture.
func (s *side) withQueues(f func(*fixture)) {
	s.withContext(func(x *fixture) {
		x.makeTable()
		x.rssQP = testutil.Must(x.newRSSQP())
		f(x)
	})
}

func (x *fixture) makeTable() {
	x.cq = testutil.Must(x.CreateCQ(x.ring(0), x.uar, uverbs.NoChannel, 0, false))
	x.wq = testutil.Must(x.CreateWQ(x.ring(1), x.pd, x.cq, false))
	x.table = testutil.Must(x.CreateTable([]uverbs.Handle{x.wq.Handle, x.wq.Handle}))
}

func (x *fixture) newRSSQP() (uverbs.Queue, error) {
	return x.CreateRSS(x.pd, x.table, new(rss.Key), uverbs.HashIPv4|uverbs.HashUDP, false)
}

// ring returns the nth of four, each with room to be larger than it says.
func (x *fixture) ring(n int) uverbs.Ring {
	start := mem.Addr(x.memory[n*16*pageSize:])
	return uverbs.Ring{Record: start, Entries: start + pageSize, Size: ringSize}
}

// command sends a core request of the given size, with 32-bit words by offset.
func (x *fixture) command(number uint32, inSize, outSize int, words map[int]uint32) (out []byte, err error) {
	in, out := make([]byte, inSize), make([]byte, outSize)
	for at, v := range words {
		native.PutUint32(in[at:], v)
	}
	r := request{header: [headerSize]byte{16: 1}, attrs: []attribute{
		{id: commandNumber, data: native.AppendUint64(nil, uint64(number))}, {id: coreIn, data: in}, {id: coreOut, output: true, data: out},
	}}
	return out, r.send(x.Kernel, x.fd)
}

// describe adds the fields of a response that the driver acts on.
func describe(r *request, err error) string {
	out := append(r.clone().part(coreOut), make([]byte, 64)...)
	if err == nil {
		switch r.name() {
		case "CREATE_CQ":
			return fmt.Sprint("ok: cqe ", native.Uint32(out[4:]))
		case "CREATE_WQ":
			return fmt.Sprint("ok: max_wr ", native.Uint32(out[12:]))
		case "QUERY_PORT":
			return fmt.Sprint("ok: link_layer ", out[37])
		case "ALLOC_UAR":
			return fmt.Sprintf("ok: length %x", r.part(0x1003))
		}
	}
	return outcome(err)
}

package shm

import (
	"bytes"
	"errors"
	"net"
	"os"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

func socketPair(t testing.TB) (a, b *net.UnixConn) {
	fds := testutil.Must(unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0))
	conn := func(fd int) *net.UnixConn {
		file := os.NewFile(uintptr(fd), "pair")
		defer file.Close()
		c := testutil.Must(net.FileConn(file)).(*net.UnixConn)
		t.Cleanup(func() { c.Close() })
		return c
	}
	return conn(fds[0]), conn(fds[1])
}

const memorySize, ringSize = 1 << 16, 8

// A hostile client has memory that it can shrink, with a ring at its start.
type hostile struct {
	channel
	file, event int
	memory      []byte
	ring        Ring
}

func newHostile(t testing.TB, conn *net.UnixConn) *hostile {
	h := &hostile{channel: channel{conn}, file: testutil.Must(unix.MemfdCreate("test", unix.MFD_CLOEXEC)), event: testutil.Must(unix.Eventfd(0, unix.EFD_CLOEXEC))}
	testutil.Check(t, unix.Ftruncate(h.file, memorySize))
	h.memory = testutil.Must(unix.Mmap(h.file, 0, memorySize, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED))
	t.Cleanup(func() { testutil.Check(t, errors.Join(unix.Munmap(h.memory), unix.Close(h.file), unix.Close(h.event))) })
	h.ring = NewRing(h.memory, ringSize, h.event)
	return h
}

func soundMessages() []body {
	return []body{&initialize{Version: version}, &addRegion{Size: memorySize}, &addRing{Log2Size: 3}, &connect{}}
}

// accept has the server read messages that a client has sent ahead, each with the
// descriptor that its type needs.
func accept(t testing.TB, messages [][]byte) (*Server, *hostile, error) {
	near, far := socketPair(t)
	h := newHostile(t, far)
	for _, m := range messages {
		fd := h.file
		if len(m) > 0 && messageType(m[0]) == typeAddRing {
			fd = h.event
		}
		_, _, err := far.WriteMsgUnix(m, unix.UnixRights(fd), nil)
		testutil.Check(t, err)
	}
	testutil.Check(t, far.CloseWrite())
	s, err := Accept(near, "test")
	if err == nil {
		t.Cleanup(func() { testutil.Check(t, s.Close("done")) })
	}
	return s, h, err
}

func encodeAll(bodies []body) (messages [][]byte) {
	for _, b := range bodies {
		messages = append(messages, encode(b))
	}
	return messages
}

func TestBadClientsAreRefused(t *testing.T) {
	testutil.NoLeaks(t)
	for want, c := range map[string]struct {
		at int
		b  body
	}{
		"Ethernet mode":      {0, &initialize{Version: version, Mode: 1}},
		"not a file of":      {1, &addRegion{Size: memorySize + 1}},
		"limit of 4 GiB":     {1, &addRegion{Size: 1<<64 - 1}},
		"out of order":       {1, &addRegion{Index: 1, Size: 1}},
		"outside its region": {2, &addRing{Offset: 1<<32 - 8}},
		"not aligned":        {2, &addRing{Offset: 1}},
		"more than 16384":    {2, &addRing{Log2Size: 200}},
		"cookie":             {2, &addRing{Offset: 4096}},
		"no ring":            {2, &addRing{Flags: flagToServer}},
		"out of place":       {3, &hello{}},
	} {
		messages := soundMessages()
		messages[c.at] = c.b
		if _, _, err := accept(t, encodeAll(messages)); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%+v: %v, want %q", c.b, err, want)
		}
	}
}

func put(w *Writer, frame []byte) error {
	return Guard(func() error {
		if err := w.Refresh(); err != nil {
			return err
		}
		w.Prefetch(64)
		return w.Put(frame)
	})
}

func TestTheWriterTrustsNothing(t *testing.T) {
	frame := bytes.Repeat([]byte("frame"), 50)
	for name, c := range map[string]struct {
		spoil func(h *hostile)
		want  error
	}{
		"sound":         {func(*hostile) {}, nil},
		"too few":       {func(h *hostile) { h.ring.SetHead(2) }, ErrFull},
		"head":          {func(h *hostile) { h.ring.SetHead(ringSize + 1) }, errHead},
		"region":        {func(h *hostile) { h.ring.At(1).Region = 1 }, errDescriptor},
		"past the end":  {func(h *hostile) { h.ring.At(0).Offset = memorySize - 99 }, errDescriptor},
		"wrapping":      {func(h *hostile) { h.ring.At(0).Offset = 1<<32 - 50 }, errDescriptor},
		"empty":         {func(h *hostile) { h.ring.At(0).Length = 0 }, errDescriptor},
		"buffers gone":  {func(h *hostile) { testutil.Check(t, unix.Ftruncate(h.file, 4096)) }, ErrFault},
		"ring gone too": {func(h *hostile) { testutil.Check(t, unix.Ftruncate(h.file, 0)) }, ErrFault},
	} {
		s, h, err := accept(t, encodeAll(soundMessages()))
		testutil.Check(t, err)
		const buffersAt = memorySize / 2
		for i := range uint16(ringSize) {
			*h.ring.At(i) = Descriptor{Offset: buffersAt + 100*uint32(i), Length: 100}
		}
		h.ring.SetHead(ringSize)
		c.spoil(h)
		if err := put(s.ToClient[0], frame); err != c.want || (s.ToClient[0].Next() == 3) != (err == nil) {
			t.Errorf("%s: %v at index %d, want %v", name, err, s.ToClient[0].Next(), c.want)
		}
		if c.want == nil && (!bytes.Equal(h.memory[buffersAt:][:250], frame) || h.ring.At(1).Flags != FlagNext || *h.ring.At(2) != Descriptor{Offset: buffersAt + 200, Length: 50}) {
			t.Errorf("the chain is %v", h.ring.descriptors)
		}
	}
}

// FuzzServer gives a server any messages, and then any ring.
func FuzzServer(f *testing.F) {
	f.Add(slices.Concat(encodeAll(soundMessages())...), []byte{6: 8, 132: 60, 137: 16})
	f.Fuzz(func(t *testing.T, messages, ring []byte) {
		s, h, err := accept(t, slices.Collect(slices.Chunk(messages[:min(len(messages), 8*messageSize)], messageSize)))
		if err != nil {
			return
		}
		copy(h.memory, ring)
		for _, w := range s.ToClient {
			for size := 1; size < 5000; size *= 3 {
				before := w.Next()
				if err := put(w, make([]byte, size)); err == ErrFault || (err == nil) != (w.Next() != before) || int(w.Next()-before) > w.Size() {
					t.Fatalf("%d bytes moved the index from %d to %d: %v", size, before, w.Next(), err)
				}
			}
		}
	})
}

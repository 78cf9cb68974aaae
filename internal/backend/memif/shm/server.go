package shm

import (
	"errors"
	"fmt"
	"net"
	"os"
	"runtime/debug"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/hw/mem"
	"github.com/millrace-io/millrace/internal/undo"
)

// Limits on a client.
const (
	maxRegions = 256
	maxRings   = 256 // each way
	maxMemory  = 4 << 30
)

// A Server is one connection of the side that listens. It trusts nothing that the
// client says or writes.
type Server struct {
	channel
	// ClientName is what the client calls itself.
	ClientName string
	// ToClient has at least one ring.
	ToClient []*Writer
	ToServer []Ring

	regions   [][]byte
	mapped    uint64
	resources undo.Stack
}

// Accept takes over a connection, and learns the client's memory. The caller then
// calls Confirm, or Close with the reason for refusing.
func Accept(conn *net.UnixConn, name string) (*Server, error) {
	s := &Server{channel: channel{conn}}
	if err := s.handshake(name); err != nil {
		return nil, errors.Join(err, s.Close(err.Error()))
	}
	return s, nil
}

func (s *Server) handshake(name string) error {
	if err := s.conn.SetDeadline(time.Now().Add(handshakeTimeout)); err != nil {
		return err
	}
	h := hello{MinVersion: version, MaxVersion: version, MaxRegion: maxRegions - 1, MaxToClient: maxRings - 1, MaxToServer: maxRings - 1, MaxLog2Size: MaxLog2Size}
	copy(h.Name[:len(h.Name)-1], name)
	if err := s.send(&h); err != nil {
		return err
	}
	first, err := expect[*initialize](s.channel)
	if err != nil {
		return err
	}
	if first.Version != version || first.Mode != 0 {
		return fmt.Errorf("version %#x in mode %d is not offered; use memif 2.0 in Ethernet mode", first.Version, first.Mode)
	}
	s.ClientName = unix.ByteSliceToString(first.Name[:])
	for {
		if err := s.send(&ack{}); err != nil {
			return err
		}
		b, fd, err := s.receive()
		if err != nil {
			return err
		}
		if done, err := s.take(b, fd); done || err != nil {
			return err
		}
	}
}

// take acts on a message of the handshake, and takes over its descriptor.
func (s *Server) take(b body, fd int) (done bool, err error) {
	if m, ok := b.(*addRing); ok && fd >= 0 {
		s.resources.Push(func() error { return unix.Close(fd) })
		return false, s.addRing(m, fd)
	}
	defer closeIfOpen(fd)
	switch m := b.(type) {
	case *addRegion:
		return false, s.addRegion(m, fd)
	case *connect:
		if len(s.ToClient) == 0 {
			return false, errors.New("the client has no ring to receive on")
		}
		return true, nil
	}
	return false, fmt.Errorf("a message of type %d is out of place, or lacks its descriptor", b.messageType())
}

func (s *Server) addRegion(m *addRegion, fd int) error {
	if int(m.Index) != len(s.regions) || m.Index >= maxRegions {
		return fmt.Errorf("region %d is out of order, or past the limit of %d", m.Index, maxRegions)
	}
	if m.Size == 0 || m.Size > maxMemory-s.mapped {
		return fmt.Errorf("a region of %d bytes is empty, or passes the limit of 4 GiB in all", m.Size)
	}
	// Touching another kind of file could make a tile wait for a disk, or for the client.
	var fs unix.Statfs_t
	if err := unix.Fstatfs(fd, &fs); err != nil || fs.Type != unix.TMPFS_MAGIC && fs.Type != unix.HUGETLBFS_MAGIC {
		return errors.New("a region must be a memfd, or a file in tmpfs or hugetlbfs")
	}
	var file unix.Stat_t
	if err := unix.Fstat(fd, &file); err != nil || file.Mode&unix.S_IFMT != unix.S_IFREG || uint64(file.Size) < m.Size {
		return fmt.Errorf("region %d is not a file of %d bytes", m.Index, m.Size)
	}
	length := mem.RoundUp(int(m.Size), int(fs.Bsize)) // huge pages can be unmapped only whole
	memory, err := unix.Mmap(fd, 0, length, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return fmt.Errorf("mapping region %d: %w", m.Index, err)
	}
	s.resources.Push(func() error { return unix.Munmap(memory) })
	s.regions = append(s.regions, memory[:m.Size:m.Size])
	s.mapped += m.Size
	return nil
}

func (s *Server) addRing(m *addRing, interrupt int) error {
	toServer, have := m.Flags&flagToServer != 0, len(s.ToClient)
	if toServer {
		have = len(s.ToServer)
	}
	if int(m.Index) != have || m.Index >= maxRings {
		return fmt.Errorf("ring %d is out of order, or past the limit of %d", m.Index, maxRings)
	}
	if m.Log2Size > MaxLog2Size || m.PrivateHeaderSize != 0 {
		return fmt.Errorf("ring %d has more than %d descriptors, or private headers", m.Index, 1<<MaxLog2Size)
	}
	size := 1 << m.Log2Size
	memory := s.Buffer(Descriptor{Region: m.Region, Offset: m.Offset, Length: uint32(RingBytes(size))})
	if memory == nil || m.Offset%8 != 0 {
		return fmt.Errorf("ring %d lies outside its region, or is not aligned", m.Index)
	}
	if kind, _ := os.Readlink(fmt.Sprint("/proc/self/fd/", interrupt)); kind != "anon_inode:[eventfd]" && kind != "" {
		return fmt.Errorf("the interrupt of ring %d is not an eventfd", m.Index)
	}
	r := ringAt(memory, size, interrupt)
	err := Guard(func() error {
		if r.header.cookie != cookie {
			return fmt.Errorf("ring %d lacks memif's cookie", m.Index)
		}
		r.SetTail(0)
		if toServer {
			r.AskForInterrupts(false)
		}
		return nil
	})
	if toServer {
		s.ToServer = append(s.ToServer, r)
	} else {
		s.ToClient = append(s.ToClient, &Writer{Ring: r, server: s})
	}
	return err
}

// Buffer returns what a descriptor names, or nil if that is not in the client's memory.
func (s *Server) Buffer(d Descriptor) []byte {
	if int(d.Region) >= len(s.regions) {
		return nil
	}
	region, end := s.regions[d.Region], uint64(d.Offset)+uint64(d.Length)
	if end > uint64(len(region)) {
		return nil
	}
	return region[d.Offset:end:end]
}

// Confirm ends the handshake.
func (s *Server) Confirm() error {
	if err := s.send(&connected{ownName()}); err != nil {
		return err
	}
	return s.conn.SetDeadline(time.Time{})
}

// Interrupt makes Wait return.
func (s *Server) Interrupt() { _ = s.conn.CloseRead() }

// Close disconnects and unmaps. Nobody may be using the rings.
func (s *Server) Close(reason string) error { return errors.Join(s.hangUp(reason), s.resources.Run()) }

// ErrFault is the result of touching memory that the client has taken away.
var ErrFault = errors.New("the client has shrunk its memory")

// Guard runs code that touches a client's memory, and survives its loss.
func Guard(touch func() error) (err error) {
	defer debug.SetPanicOnFault(debug.SetPanicOnFault(true))
	defer func() {
		switch r := recover().(type) {
		case nil:
		case interface{ Addr() uintptr }:
			err = ErrFault
		default:
			panic(r)
		}
	}()
	return touch()
}

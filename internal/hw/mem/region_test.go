package mem

import (
	"errors"
	"os"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

func TestARegionPrefersItsNode(t *testing.T) {
	r, err := MapHugeNear(System{}, hugePage, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	if errors.Is(r.Unbound, unix.ENOSYS) || errors.Is(r.Unbound, unix.EPERM) {
		t.Skip("this kernel or sandbox has no memory policies")
	}
	const byAddress, preferred = 2, 1
	var mode int32
	var nodes [16]uint64
	_, _, errno := unix.Syscall6(unix.SYS_GET_MEMPOLICY, uintptr(unsafe.Pointer(&mode)), uintptr(unsafe.Pointer(&nodes)), 64*uintptr(len(nodes)), Addr(r.Bytes), byAddress, 0)
	if r.Unbound != nil || errno != 0 || mode != preferred || nodes != [16]uint64{1} {
		t.Errorf("binding gave %v; the policy is %d over nodes %b (%v)", r.Unbound, mode, nodes[0], errno)
	}
}

// stingy grants huge pages that fault when touched, as under a cgroup's limit.
type stingy struct {
	System
	empty *os.File
}

func (s stingy) Mmap(fd int, offset int64, length, prot, flags int) ([]byte, error) {
	if flags&unix.MAP_HUGETLB != 0 {
		return unix.Mmap(int(s.empty.Fd()), 0, length, prot, unix.MAP_SHARED)
	}
	return s.System.Mmap(fd, offset, length, prot, flags)
}

func TestHugePagesThatFaultAreGivenUp(t *testing.T) {
	empty, err := os.Create(t.TempDir() + "/empty")
	if err != nil {
		t.Fatal(err)
	}
	defer empty.Close()
	r, err := MapHuge(stingy{empty: empty}, hugePage)
	if err != nil {
		t.Fatal(err)
	}
	defer r.Close()
	if r.Pages == HugePages {
		t.Fatal("the region kept pages that are not there")
	}
	r.Bytes[0] = 1
}

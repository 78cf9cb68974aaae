// Package mem manages memory that is shared with a kernel or a card. It lies
// outside the Go heap, so its addresses can be kept as integers, which the
// collector neither scans nor moves.
package mem

import "unsafe"

// At returns the T at addr.
func At[T any](addr uintptr) *T { return *(**T)(unsafe.Pointer(&addr)) }

// Slice returns the n elements that start at addr.
func Slice[T any](addr uintptr, n int) []T { return unsafe.Slice(At[T](addr), n) }

// Addr returns the address of s, which must be mapped or pinned.
func Addr[T any](s []T) uintptr { return uintptr(unsafe.Pointer(unsafe.SliceData(s))) }

// AddrOf returns the address of *p, which must be mapped or pinned.
func AddrOf[T any](p *T) uintptr { return uintptr(unsafe.Pointer(p)) }

// BytesOf returns the memory of *p, which must hold no pointers.
func BytesOf[T any](p *T) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(p)), unsafe.Sizeof(*p))
}

// Cast returns the memory of s as elements of another type, whose pointers, if
// any, lie at the same places.
func Cast[To, From any](s []From) []To {
	var to To
	var from From
	n := uintptr(len(s)) * unsafe.Sizeof(from) / unsafe.Sizeof(to)
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(s))), n)
}

// As returns *p as another type of the same layout. For a slice it is Cast without
// the dozen instructions that check a length.
func As[To, From any](p *From) To { return *(*To)(unsafe.Pointer(p)) }

// RoundUp rounds n up to a multiple of unit.
func RoundUp(n, unit int) int { return (n + unit - 1) / unit * unit }

// Offset returns the T that lies n bytes into b, without a bounds check.
func Offset[T any](b []byte, n uintptr) *T {
	return (*T)(unsafe.Add(unsafe.Pointer(unsafe.SliceData(b)), n))
}

package classify

import "github.com/millrace-io/millrace/internal/wire/packet"

// resolveGroup4 is resolveGroup4InGo in half the instructions: the compiler
// runs out of registers there, and checks bounds.
//
//go:noescape
func resolveGroup4(descs []packet.Desc, addrsAt uintptr, mask uint64, s scope, pages []*hashPage) (n int, flows uint32)

// desc brings the offsets of a Desc's fields into go_asm.h.
type desc packet.Desc

var _ desc

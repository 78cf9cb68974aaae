package ring

import (
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/wire/packet"
)

// takeVector describes the packets from..to-1, until one is not of the shape. It gives each
// its port's shortcut as its flow, and returns those ORed and ANDed, and the
// payload bytes. If ports is nil it gives them all the program's flow instead, and
// stops at one that differs from the first under the mask s.alike. It needs AVX2.
//
//go:noescape
func takeVector(s *shape, ahead *lookahead, cqes *cqe, frames *uintptr, descs *packet.Desc, from, to int, ports *classify.Ports) (taken int, bytes uint32, anyFlows, allFlows uint16)

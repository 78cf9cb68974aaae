package netdev

import (
	"encoding/binary"
	"errors"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"
)

// A frame written to a TAP interface is received by this host, which would answer,
// route or learn from it. Traffic control runs after packet sockets have seen what
// arrives, and before they see what leaves. So a filter that drops everything in
// both directions shows a listener our frames, and nothing else. The filter is
// classic BPF, which needs no CAP_BPF.

// From linux/pkt_sched.h, linux/pkt_cls.h and linux/rtnetlink.h.
const (
	clsactParent  = 0xfffffff1
	clsactHandle  = 0xffff0000
	ingressParent = 0xfffffff2
	egressParent  = 0xfffffff3

	tcaKind    = 1
	tcaOptions = 2

	tcaBPFOpsLen = 4
	tcaBPFOps    = 5
	tcaBPFFlags  = 8

	directAction = 1 // TCA_BPF_FLAG_ACT_DIRECT
	actionShot   = 2 // TC_ACT_SHOT
)

// A tcHeader is struct tcmsg.
type tcHeader struct {
	Family, Index, Handle, Parent, Info uint32
}

// filterHeader names our filter: the first in order, for every protocol.
func (l *link) filterHeader(parent uint32) tcHeader {
	const priority = 1
	everything := binary.NativeEndian.Uint16(binary.BigEndian.AppendUint16(nil, unix.ETH_P_ALL))
	return tcHeader{Index: l.index, Handle: 1, Parent: parent, Info: priority<<16 | uint32(everything)}
}

func (l *link) isolate() error {
	if l.isolated {
		return nil
	}
	qdisc := netlink.NewAttributeEncoder()
	qdisc.String(tcaKind, "clsact")
	err := execute(unix.RTM_NEWQDISC, netlink.Create|netlink.Excl, tcHeader{Index: l.index, Handle: clsactHandle, Parent: clsactParent}, qdisc)
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return l.explain(err)
	}
	program, err := binary.Append(nil, binary.NativeEndian, unix.SockFilter{Code: unix.BPF_RET | unix.BPF_K, K: actionShot})
	if err != nil {
		return err
	}
	for _, parent := range []uint32{ingressParent, egressParent} {
		filter := netlink.NewAttributeEncoder()
		filter.String(tcaKind, "bpf")
		filter.Nested(tcaOptions, func(options *netlink.AttributeEncoder) error {
			options.Uint16(tcaBPFOpsLen, 1)
			options.Bytes(tcaBPFOps, program)
			options.Uint32(tcaBPFFlags, directAction)
			return nil
		})
		if err := execute(unix.RTM_NEWTFILTER, netlink.Create|netlink.Replace, l.filterHeader(parent), filter); err != nil {
			return l.explain(err)
		}
	}
	l.isolated = true
	return nil
}

func (l *link) removeFilters() error {
	return l.explain(errors.Join(
		execute(unix.RTM_DELTFILTER, 0, l.filterHeader(ingressParent), nil),
		execute(unix.RTM_DELTFILTER, 0, l.filterHeader(egressParent), nil),
	))
}

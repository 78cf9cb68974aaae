//go:build linux

package host

import (
	"fmt"
	"slices"

	"github.com/mdlayher/netlink"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/rtnl"
)

const (
	sizeofTcMsg = 20 // struct tcmsg of linux/rtnetlink.h, whose second word is the link
	tcaKind     = 1  // TCA_KIND
)

// These queueing disciplines split a GSO message, drop the segments that do not
// fit, and report success if any did (tbf_segment, cake_enqueue and
// taprio_enqueue_segmented).
var splittingQdiscs = []string{"tbf", "cake", "taprio"}

type allQdiscs struct{}

func (allQdiscs) MarshalBinary() ([]byte, error) { return make([]byte, sizeofTcMsg), nil }

// LinksThatSplitGSO returns the interfaces that can lose a part of a GSO message
// and not tell the sender, with the VLANs, bonds and bridges above them.
func LinksThatSplitGSO(links []Link) (indexes []int, err error) {
	conn, err := netlink.Dial(unix.NETLINK_ROUTE, nil)
	if err != nil {
		return nil, fmt.Errorf("listing queueing disciplines: %w", err)
	}
	defer conn.Close()
	replies, err := rtnl.Dump(conn, unix.RTM_GETQDISC, allQdiscs{}, nil)
	if err != nil && !rtnl.Unavailable(err) { // a kernel may be built without any
		return nil, fmt.Errorf("listing queueing disciplines: %w", err)
	}
	add := func(index int) {
		if index != 0 && !slices.Contains(indexes, index) {
			indexes = append(indexes, index)
		}
	}
	for _, m := range replies {
		if len(m.Data) >= sizeofTcMsg && slices.Contains(splittingQdiscs, rtnl.ParseAttrs(m.Data, sizeofTcMsg).Text(tcaKind)) {
			add(int(native.Uint32(m.Data[4:])))
		}
	}
	for i := 0; i < len(indexes); i++ {
		for _, l := range links {
			if l.Index == indexes[i] {
				add(l.Master)
			} else if l.Parent == indexes[i] {
				add(l.Index)
			}
		}
	}
	return indexes, nil
}

package socket

import (
	"fmt"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/flow"
)

// checkDescriptors refuses, before any is opened, more sockets than the process can have.
func (d *Device) checkDescriptors(rules []flow.Rule) error {
	// Fewer than this are quick to open and close again, and are then known to fit or not.
	const few = 256
	var limit unix.Rlimit
	if err := unix.Getrlimit(unix.RLIMIT_NOFILE, &limit); err != nil {
		return fmt.Errorf("reading the limit on descriptors: %w", err)
	}
	needed, seen := 0, map[binding]bool{}
	for _, r := range rules {
		for _, b := range d.bindings(r) {
			if d.endpoints[b] != nil || seen[b] {
				continue
			}
			seen[b] = true
			if b.gre || b.addr.IsMulticast() {
				needed++
			} else {
				needed += len(d.spread)
			}
		}
		if total := needed + len(d.sockets); needed > few && uint64(total) > limit.Cur {
			return fmt.Errorf("%v: %w: the rules need at least %d sockets, one for each port, family and tile, and the limit is %d; "+
				"name fewer ports or one family, or raise the limit with ulimit -n or LimitNOFILE=", r, unix.EMFILE, total, limit.Cur)
		}
	}
	return nil
}

//go:build vm

package parity

import (
	"regexp"
	"strings"
)

// unasked matches the requests that would spoil the questions after them.
var unasked = regexp.MustCompile(strings.Join([]string{
	// ib_uverbs_ex_modify_wq refuses a state beyond IB_WQS_ERR but keeps its
	// hold on the queue, which then cannot be destroyed.
	`MODIFY_WQ in\+(8|12) high`,
	// Linux 6.1 runs the guest out of memory for a queue of 2^30 entries.
	`CREATE_WQ driver-in\+16 high`,
	// The kernel takes any unknown counter mode for the manual one, and binds.
	`netlink 0x1410 .* wrong attribute 74`,
}, "|"))

// An exception lets the software NIC refuse what the kernel accepts, or refuses
// for another reason. It may never accept what the kernel refuses.
type exception struct {
	question     string // a regular expression for the whole question
	kernel, soft string // how the answers begin
}

func (e exception) covers(question, kernel, soft string) bool {
	return regexp.MustCompile("^(?:"+e.question+")$").MatchString(question) &&
		strings.HasPrefix(kernel, e.kernel) && strings.HasPrefix(soft, e.soft) && !strings.HasPrefix(soft, "ok")
}

var exceptions = []exception{
	// The software NIC lacks these features, and says so rather than ignore them.
	{`context GET_CONTEXT driver-in( of 16 bytes|\+24 = 0)`, "ok", "ENOTSUP"}, // static UARs
	{`(receive|striding) CREATE_WQ in\+32 = 1`, "ok", "ENOTSUP"},              // VLAN stripping
	{`striding CREATE_WQ driver-in\+32 = 0`, "ok", "EINVAL"},                  // entries of two segments
	{`send CREATE_QP in\+28 = 1`, "ok", "ENOTSUP"},                            // a receive side
	{`(udp|gre) CREATE_FLOW in\+8 = 1`, "ok", "ENOTSUP"},                      // default rules
	{`rule: GRE in GRE`, "ok", "ENOTSUP"},

	// Firmware decides whether a reset must name the queue's state. The emulated
	// card does not ask that; the software NIC does, so the driver suits both.
	{`receive queue in state \d, from \d to 0|receive MODIFY_WQ in\+8 = 0`, "ok", "EINVAL"},
}

package nic

import "slices"

// loopBack offers a sent frame to the port's own flow tables, if it is for this
// port and the kernel has enabled local loopback (mlx5_ib_enable_lb). It reports
// whether that is the end of the frame: multicast goes on to the wire as well.
func (d *Device) loopBack(sender *sq, frame []byte) (consumed bool) {
	own := [6]byte(frame) == d.cfg.MAC && d.port.loopUnicast
	if own || isMulticast(frame) && d.port.loopMulticast {
		d.looped++
		d.steer(slices.Clone(frame), sender)
	}
	return own
}

func isMulticast(frame []byte) bool { return frame[0]&1 != 0 }

// takes reports whether a TIR accepts a frame. One from its own transport domain
// needs a bit in self_lb_block, where, despite the name, a set bit allows: see
// mlx5e_refresh_tirs and create_rss_raw_qp_tir.
func (t *tir) takes(frame []byte, sender *sq) bool {
	return sender == nil || sender.domain != t.domain || t.selfLoopback>>bit(isMulticast(frame))&1 != 0
}

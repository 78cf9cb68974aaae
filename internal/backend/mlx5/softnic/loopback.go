package softnic

import "time"

// MLX5_QP_FLAG_TIR_ALLOW_SELF_LB_UC and _MC.
const loopUnicast, loopMulticast = 0x40, 0x80

// loopsBack follows mlx5_ib_enable_lb: one such flag, or a second context,
// turns the port's local loopback on for everyone.
func (c *Card) loopsBack() bool {
	return !c.cfg.NoLoopback && (c.loopUsers > 0 || len(c.contexts) > 1)
}

// loopBack offers a sent frame to the port's own rules, link or no link. It
// reports whether that is the end of it: multicast goes to the wire as well.
func (c *Card) loopBack(frame []byte, sender *context) (consumed bool) {
	own := [6]byte(frame) == c.cfg.MAC
	if own || frame[0]&1 != 0 {
		c.receive(frame, time.Now(), false, sender)
	}
	return own
}

// takes drops a frame of its own transport domain, unless a flag allows it.
func (h *rssQP) takes(frame []byte, sender *context) bool {
	return sender != h.context || h.hearsItself&(loopUnicast<<(frame[0]&1)) != 0
}

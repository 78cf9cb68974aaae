package header

import "github.com/millrace-io/millrace/internal/hw/sendring"

// Fill posts a frame for each payload, until the ring is full or a payload is
// longer than most, and returns how many it posted.
func (t *Template) Fill(r *sendring.Ring, payloads [][]byte, most int) (posted int) {
	payloads = payloads[:min(len(payloads), r.Free())]
	if len(payloads) > 1 {
		posted = t.fillVector(r, payloads, most)
	}
	for ; posted < len(payloads) && len(payloads[posted]) <= most; posted++ {
		r.Post(t.Write(r.Next(), payloads[posted], r.Offloads))
	}
	return posted
}

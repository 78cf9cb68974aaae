package sendring

import (
	"fmt"
	"testing"
)

func TestSendRingFillsAcrossTheWrap(t *testing.T) {
	const start = 1<<32 - 2
	r := Ring{Base: 4096, Stride: 100, Frames: make([]Outgoing, 4), Posted: start, Flushed: start, Done: start}
	r.Attach(nil)
	var addrs []uintptr
	for !r.Full() && len(addrs) < 9 {
		addrs = append(addrs, r.Addr(r.Posted))
		r.Post(60+len(addrs), NoOffload)
	}
	if got := fmt.Sprint(addrs, r.Frames); got != "[4296 4396 4096 4196] [{63 0 false 0} {64 0 false 0} {61 0 false 0} {62 0 false 0}]" {
		t.Errorf("got %s", got)
	}
}

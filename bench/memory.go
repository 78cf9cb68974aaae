package main

import (
	"fmt"
	"os"
	"strings"
	"time"
)

// memory measures the demo, at full speed, against the 30 MiB that a daemon may
// use beyond its frames.
func memory(s *session) (r result, err error) {
	const tiles, framesPerTile, allowance = 2, 1024 + 1 + 64, 30 // as in the demo
	p, err := s.startMillrace(fmt.Sprintf("demo --duration 0 --tiles %d", tiles))
	if err != nil {
		return r, err
	}
	defer p.kill()
	var beyond [2]float64
	for i := range beyond {
		time.Sleep(2 * time.Second)
		status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", p.cmd.Process.Pid))
		if err != nil {
			return r, err
		}
		var kib int
		_, rest, _ := strings.Cut(string(status), "VmHWM:")
		if _, err := fmt.Sscan(rest, &kib); err != nil {
			return r, err
		}
		beyond[i] = float64(kib<<10-tiles*framesPerTile*frameStride) / (1 << 20)
	}
	note := fmt.Sprintf("peak resident memory less frames, against the allowance; it grew by %.2f in 2 s", beyond[1]-beyond[0])
	return result{Ours: beyond[1], Peer: allowance, Ratio: beyond[1] / allowance, Unit: "MiB", Limit: 1, Note: note}, nil
}

package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"slices"
	"time"

	"github.com/millrace-io/millrace/internal/host/affinity"
)

// A lapper does one lap of a job, and returns how long the timed part took. It
// adds what it saw to a digest, which shows that both sides did the same work.
type lapper interface {
	lap() time.Duration
	takeDigest() uint64
}

// A cPeer is a running C program that does laps on request.
type cPeer struct {
	cmd *exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

// startC runs c/NAME.c, built with the given flags.
func startC(_ *session, name string, flags []string, args ...string) (*cPeer, error) {
	program, err := compile(name, flags)
	if err != nil {
		return nil, err
	}
	p := &cPeer{cmd: exec.Command(program, args...)}
	in, err1 := p.cmd.StdinPipe()
	out, err2 := p.cmd.StdoutPipe()
	p.in, p.out, p.cmd.Stderr = in, bufio.NewReader(out), os.Stderr
	return p, errors.Join(err1, err2, p.cmd.Start())
}

func (p *cPeer) laps(n int) (medianLap float64, digest uint64, err error) {
	if _, err = fmt.Fprintln(p.in, n); err == nil {
		_, err = fmt.Fscanln(p.out, &medianLap, &digest)
	}
	return medianLap, digest, err
}

func (p *cPeer) stop() {
	p.in.Close()
	_ = p.cmd.Wait() // laps has reported any failure
}

// medianLap fails if the laps allocate. It tries a few times, as the runtime and the router do too at times.
func medianLap(l lapper, n int) (nanoseconds float64, digest uint64, err error) {
	times := make([]float64, n)
	var before, after runtime.MemStats
	for range 5 {
		runtime.ReadMemStats(&before)
		for i := range times {
			times[i] = float64(l.lap())
		}
		runtime.ReadMemStats(&after)
		if digest = l.takeDigest(); after.Mallocs-before.Mallocs < uint64(n) {
			return median(times), digest, nil
		}
	}
	return 0, 0, fmt.Errorf("%d allocations in %d laps", after.Mallocs-before.Mallocs, n)
}

// raceC compares our laps with those of the fastest of the peers.
func raceC(s *session, ours lapper, packetsPerLap int, peers ...*cPeer) (result, error) {
	laps := lapsPerTurn(packetsPerLap)
	var want uint64
	timeOurs := func() (ns float64, err error) {
		ns, want, err = medianLap(ours, laps)
		return ns / float64(packetsPerLap), err
	}
	timePeer := func(p *cPeer) (float64, error) {
		ns, digest, err := p.laps(laps)
		if err == nil && (digest != want || want == 0) {
			err = fmt.Errorf("the two sides did different work: digests %d and %d", want, digest)
		}
		return ns / float64(packetsPerLap), err
	}

	const trials = 15
	times := map[*cPeer][]float64{}
	for range trials {
		if _, err := timeOurs(); err != nil {
			return result{}, err
		}
		for _, p := range peers {
			ns, err := timePeer(p)
			if err != nil {
				return result{}, err
			}
			times[p] = append(times[p], ns)
		}
	}
	fastest := slices.MinFunc(peers, func(a, b *cPeer) int { return cmp.Compare(median(times[a]), median(times[b])) })
	return alternateFor(s.raceTime(), timeOurs, func() (float64, error) { return timePeer(fastest) })
}

// raceOurs compares two jobs of our own, which must come to the same digest.
func raceOurs(s *session, ours, other lapper, packetsPerLap int) (result, error) {
	var digests [2]uint64
	timer := func(side int, l lapper) func() (float64, error) {
		return func() (ns float64, err error) {
			ns, digests[side], err = medianLap(l, lapsPerTurn(packetsPerLap))
			return ns / float64(packetsPerLap), err
		}
	}
	r, err := alternateFor(s.raceTime(), timer(0, ours), timer(1, other))
	if err == nil && digests[0] != digests[1] {
		err = fmt.Errorf("the two sides did different work: digests %d", digests)
	}
	return r, err
}

// lapsPerTurn keeps turns to about a millisecond, so that both sides of a round
// mostly meet the same load from whatever shares the core.
func lapsPerTurn(packetsPerLap int) int { return max(5, 30_000/packetsPerLap) }

func (s *session) raceTime() time.Duration {
	if s.quick {
		return 1500 * time.Millisecond
	}
	return 4 * time.Second
}

// pinned runs a benchmark on one CPU. The programs that it starts inherit that.
func pinned(run func(*session) (result, error)) func(*session) (result, error) {
	return func(s *session) (r result, err error) {
		done := make(chan struct{})
		go func() {
			defer close(done)
			runtime.LockOSThread() // for good, so that the pinned thread ends
			var cpus []int
			if cpus, err = affinity.Allowed(); err == nil {
				err = affinity.Pin(cpus[len(cpus)-1])
			}
			if err == nil {
				r, err = run(s)
			}
		}()
		<-done
		return r, err
	}
}

// The main goroutine keeps the main thread, so that no benchmark pins that.
func init() { runtime.LockOSThread() }

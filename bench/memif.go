package main

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/internal/backend"
	"github.com/millrace-io/millrace/internal/backend/memif"
	"github.com/millrace-io/millrace/internal/backend/memif/shm"
	"github.com/millrace-io/millrace/internal/classify"
	"github.com/millrace-io/millrace/internal/testutil/testframe"
	"github.com/millrace-io/millrace/internal/wire/drop"
)

// memifBenchmarks have this process as the sender, and as the reader. A round fills
// a ring while the program under test is frozen, and times how fast it then empties.
var memifBenchmarks = []benchmark{
	{"memif_rx", true, memifJob{limit: 0.8}.run},
	{"memif_tx", false, memifJob{limit: 1, forwards: true}.run},
	{"memif_flood", false, memifFlood},
}

const memifLog2Ring = 13

type memifJob struct {
	limit    float64
	forwards bool
}

// A memifSide is a program that takes frames from us, and may hand them on to us.
type memifSide struct {
	*process
	in      *shm.Server
	out     *memif.Device
	offered int
}

func (s *session) startMemifTestpmd(cpu int, ports []string, options string) (*process, error) {
	args := fmt.Sprintf("-oL dpdk-testpmd --lcores 0@%[1]d,1@%[1]d --no-huge -m 256 --no-pci --no-shconf --no-telemetry", cpu)
	for i, port := range ports {
		args += fmt.Sprintf(" --vdev net_memif%d,socket-abstract=no,rsize=%d,%s", i, memifLog2Ring, port)
	}
	return s.start("Press enter to exit", "stdbuf", strings.Fields(args+" -- --total-num-mbufs 8192 --no-mlockall --burst 64 "+options)...)
}

func (j memifJob) run(s *session) (result, error) {
	if err := needTools("dpdk-testpmd", "stdbuf"); err != nil {
		return result{}, err
	}
	own, tested, err := twoCPUs()
	if err != nil {
		return result{}, err
	}
	var sides [2]memifSide
	for i, start := range []func(in, out string) (*process, error){
		func(in, out string) (*process, error) {
			output := map[bool]string{false: "count", true: "memif:" + out}[j.forwards]
			return s.startMillrace(fmt.Sprintf("run --backend memif --interface %s --ring-size %d --cpus %d --flow udp:%d --output %s --summary -", in, 1<<memifLog2Ring, tested, port, output))
		},
		func(in, out string) (*process, error) {
			if j.forwards {
				return s.startMemifTestpmd(tested, []string{"role=client,socket=" + in, "role=server,socket=" + out}, "--forward-mode io")
			}
			return s.startMemifTestpmd(tested, []string{"role=client,socket=" + in}, "--forward-mode rxonly")
		},
	} {
		defer sides[i].close()
		if err := sides[i].open(fmt.Sprintf("%s/memif%d-%t", s.dir, i, j.forwards), j.forwards, start); err != nil {
			return result{}, err
		}
	}
	r, err := onCPU(own, func() (result, error) { return alternate(s.turns(100), sides[0].round, sides[1].round) })
	r.Limit, r.Note = j.limit, map[bool]string{false: "dpdk-testpmd rxonly", true: "dpdk-testpmd io, from memif to memif"}[j.forwards]
	if err != nil {
		return r, err
	}
	return r, sides[0].checkDelivered(sides[0].offered)
}

func (m *memifSide) open(path string, forwards bool, start func(in, out string) (*process, error)) error {
	listener, err := net.ListenUnix(shm.Network, &net.UnixAddr{Name: path + ".in"})
	if err != nil {
		return err
	}
	defer listener.Close()
	defer os.Remove(path + ".out") // a killed server would leave it in the next one's way
	accepted := make(chan error, 1)
	go func() {
		conn, err := listener.AcceptUnix()
		if err == nil {
			m.in, err = shm.Accept(conn, "bench")
		}
		if err == nil {
			err = m.in.Confirm()
		}
		accepted <- err
	}()
	if m.process, err = start(path+".in", path+".out"); err != nil {
		return err
	}
	if err := <-accepted; err != nil {
		return err
	}
	if forwards {
		m.out, err = memif.Open(backend.Config{Interface: path + ".out", Tiles: 1, RingSize: 1 << memifLog2Ring, SendSize: 64, Spares: 1, Report: func(backend.Event) {}})
		if err != nil {
			return err
		}
	}
	time.Sleep(50 * time.Millisecond) // for it to offer its buffers
	return m.freeze()
}

func (m *memifSide) close() {
	if m.process != nil {
		m.kill()
	}
	if m.in != nil {
		m.in.Close("done")
	}
	if m.out != nil {
		m.out.Close()
	}
}

// memifFrames have payloads of 18 to 127 bytes, and UDP checksums.
var memifFrames = sync.OnceValue(func() (frames [][]byte) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 256 {
		frames = append(frames, testframe.Spec{Payload: make([]byte, 18+random.IntN(110))}.Build())
	}
	return frames
})

func (m *memifSide) round() (float64, error) {
	for range 200 {
		if cost, watched, err := m.try(); watched || err != nil {
			return cost, err
		}
	}
	return 0, skipped("the machine is too busy to time a round")
}

// try times from the ring's first move, so that waking up is left out.
func (m *memifSide) try() (cost float64, watched bool, err error) {
	const packets = 1<<memifLog2Ring - 256
	w, frames := m.in.ToClient[0], memifFrames()
	err = w.Refresh()
	for i := 0; i < packets && err == nil; i++ {
		err = w.Put(frames[i%len(frames)])
	}
	if err != nil {
		return 0, false, err
	}
	m.offered += packets
	w.Publish()
	w.Signal()
	start, end := w.Head(), w.Next()+uint16(w.Size())
	if err := m.thaw(); err != nil {
		return 0, false, err
	}
	first, last := start, start
	var firstAt, lastAt time.Duration
	for began := time.Now(); last != end && lastAt < 20*time.Millisecond; {
		for since := lastAt; lastAt-since < 2*time.Microsecond; { // each look takes the index's cache line away
			lastAt = time.Since(began)
		}
		last = w.Head()
		if first == start {
			first, firstAt = last, lastAt
		}
	}
	err = m.await("take every packet", func() bool { return w.Head() == end })
	if err == nil && m.out != nil {
		err = m.takeOutput(packets)
	}
	return float64(lastAt-firstAt) / float64(last-first), last-first > packets/2, errors.Join(err, m.freeze())
}

func (m *memifSide) takeOutput(packets int) error {
	var rules atomic.Pointer[classify.Table]
	rules.Store(classify.New([]classify.Entry{{Rule: flow.Rule{Port: port}}}))
	q := m.out.Queues(0)[0]
	return m.await("hand on every packet, sound", func() bool {
		for {
			b := backend.Burst{Rules: &rules, Drops: new(drop.Counts)}
			if q.Poll(&b) == 0 {
				return packets == 0
			}
			packets -= b.N
			q.Recycle()
		}
	})
}

// memifFlood has DPDK's generator drive the whole daemon, and fails unless the two
// count the same. So both figures are the one rate.
func memifFlood(s *session) (r result, err error) {
	const duration = 3 * time.Second
	if err := needTools("dpdk-testpmd", "stdbuf"); err != nil {
		return r, err
	}
	own, tested, err := twoCPUs()
	if err != nil {
		return r, err
	}
	path := s.dir + "/flood"
	sender, err := s.startMemifTestpmd(own, []string{"role=server,socket=" + path}, "--forward-mode txonly")
	if err != nil {
		return r, err
	}
	defer sender.kill()
	began := time.Now()
	ours, err := s.startMillrace(fmt.Sprintf("run --backend memif --interface %s --cpus %d --flow udp:9 --summary -", path, tested))
	if err != nil {
		return r, err
	}
	defer ours.kill()
	time.Sleep(duration)
	took := time.Since(began)
	if err := sender.stdin.Close(); err != nil {
		return r, err
	}
	<-sender.ended
	counts := regexp.MustCompile(`TX-packets: *(\d+)`).FindStringSubmatch(sender.output())
	if counts == nil {
		return r, fmt.Errorf("testpmd gave no counts:\n%s", sender.output())
	}
	sent, _ := strconv.Atoi(counts[1])
	rate := float64(sent) / took.Seconds() / 1e6
	return result{Ours: rate, Peer: rate, Ratio: 1, Unit: "Mpps", Note: fmt.Sprintf("dpdk-testpmd txonly sent %d, and all were received", sent)}, ours.checkCount("received", sent)
}

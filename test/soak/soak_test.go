// Package soak_test keeps millrace under overload and change, and requires flat
// memory and exact counts. It takes seconds; for the long run, as root:
//
//	MILLRACE_SOAK=10m go test -v -count 1 -timeout 15m ./test/soak
package soak_test

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/millrace-io/millrace/internal/testutil"
)

const (
	tiles     = 2
	minRounds = 24 // so that on a slow machine the first third still has every kind of round
	kib, mib  = 1 << 10, 1 << 20
)

var length = testutil.Must(time.ParseDuration(cmp.Or(os.Getenv("MILLRACE_SOAK"), "3s")))

func TestMain(m *testing.M) {
	flag.Parse()
	// Isolate gives its process a timeout that is too short for a long run.
	_ = flag.Set("test.timeout", (length + 4*time.Minute).String())
	m.Run()
}

// TestSoak runs its parts at once, each in a process of its own.
func TestSoak(t *testing.T) {
	var parts sync.WaitGroup
	for name, soak := range map[string]func(*testing.T){
		"afxdp-count":    func(t *testing.T) { soakDaemon(t, "afxdp", false) },
		"afxdp-outputs":  func(t *testing.T) { soakDaemon(t, "afxdp", true) },
		"socket-count":   func(t *testing.T) { soakDaemon(t, "socket", false) },
		"socket-outputs": func(t *testing.T) { soakDaemon(t, "socket", true) },
		"mlx5-simulated": soakEngine,
	} {
		parts.Go(func() {
			t.Run(name, func(t *testing.T) {
				if testutil.Isolate(t) {
					soak(t)
				}
			})
		})
	}
	parts.Wait()
}

// rounds counts from 1 for the length of the soak, and rests between rounds.
func rounds(yield func(int) bool) {
	rest := min(length/300, 300*time.Millisecond)
	for i, end := 1, time.Now().Add(length); (i <= minRounds || time.Now().Before(end)) && yield(i); i++ {
		time.Sleep(rest)
	}
}

func total(counts map[string]uint64) (sum uint64) {
	for _, n := range counts {
		sum += n
	}
	return sum
}

// A history has what a process used after each round, by resource.
type history map[string][]int

const (
	ownMemory   = "KiB resident, less rings and frames"
	ringMemory  = "KiB resident in rings and frames"
	ringSpace   = "KiB mapped for rings and frames"
	liveHeap    = "KiB of live heap"
	descriptors = "descriptors"
	threads     = "threads"
	goroutines  = "goroutines"
)

func (h history) add(resource string, n int) { h[resource] = append(h[resource], n) }

// sample knows frames by their MADV_DONTFORK, and AF_XDP's rings by their socket.
func (h history) sample(pid int) {
	proc := fmt.Sprint("/proc/", pid)
	var own, rings, space, size, resident int
	var ofSocket bool
	for line := range strings.Lines(string(testutil.Must(os.ReadFile(proc + "/smaps")))) {
		switch fields := strings.Fields(line); {
		case !strings.HasSuffix(fields[0], ":"):
			ofSocket = strings.Contains(line, "socket:[")
		case fields[0] == "Size:":
			size = testutil.Must(strconv.Atoi(fields[1]))
		case fields[0] == "Rss:":
			resident = testutil.Must(strconv.Atoi(fields[1]))
		case fields[0] == "VmFlags:" && (ofSocket || slices.Contains(fields, "dc")):
			rings, space = rings+resident, space+size
		case fields[0] == "VmFlags:":
			own += resident
		}
	}
	h.add(ownMemory, own)
	h.add(ringMemory, rings)
	h.add(ringSpace, space)
	h.add(descriptors, len(testutil.Must(os.ReadDir(proc+"/fd"))))
	h.add(threads, len(testutil.Must(os.ReadDir(proc+"/task"))))
}

// requireFlat compares the least of the last third, which a leak must raise,
// with the most of the first third, plus the slack for that resource.
func (h history) requireFlat(t *testing.T, slack map[string]int) {
	t.Helper()
	median := func(s []int) int { return slices.Sorted(slices.Values(s))[len(s)/2] }
	for resource, used := range h {
		third := len(used) / 3
		first, middle, last := used[:third], used[third:2*third], used[2*third:]
		t.Logf("%s: medians by third %d, %d, %d; peak %d", resource, median(first), median(middle), median(last), slices.Max(used))
		if allowed, held := slack[resource]; held && slices.Min(last) > slices.Max(first)+allowed {
			t.Errorf("%s grew from at most %d to at least %d", resource, slices.Max(first), slices.Min(last))
		}
	}
}

package chaos

import (
	"bufio"
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/gopacket/gopacket/pcapgo"
	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/testutil"
)

// A tally is how often each number reached one output's receiver.
type tally struct {
	mu    sync.Mutex
	times map[int]int
}

func (r *rig) newTally(output string) *tally {
	r.tallies[output] = &tally{times: map[int]int{}}
	return r.tallies[output]
}

// add takes a payload, or a frame that ends in one. What holds no number counts as -1.
func (t *tally) add(data []byte) {
	n, err := strconv.Atoi(string(data[max(0, len(data)-10):]))
	if err != nil {
		n = -1
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	t.times[n]++
}

func (t *tally) distinct() uint64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return uint64(len(t.times))
}

func (t *tally) hasAll(first, end int) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	for n := first; n < end; n++ {
		if t.times[n] == 0 {
			return false
		}
	}
	return true
}

// wrong returns the numbers that came twice, or were never offered.
func (t *tally) wrong(offered int) (numbers []int) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for n, times := range t.times {
		if times > 1 || n < 0 || n >= offered {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// gaps says how many numbers are missing from each hundred, to match with the faults.
func (t *tally) gaps(offered int) string {
	missing := map[int]int{}
	for n := range offered {
		if !t.hasAll(n, n+1) {
			missing[n-n%100]++
		}
	}
	return fmt.Sprint(missing)
}

// receiveDatagrams listens on every address, with room for all that a round sends.
func (r *rig) receiveDatagrams(output string, port int) {
	got := r.newTally(output)
	conn := testutil.Must(net.ListenUDP("udp", &net.UDPAddr{Port: port}))
	r.Cleanup(func() { conn.Close() })
	r.setOption(conn, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 64<<20)
	go func() {
		b := make([]byte, 2000)
		for {
			n, err := conn.Read(b)
			if err != nil {
				return
			}
			got.add(b[:n])
		}
	}()
}

// receiveStream listens for the output that is named after its network.
func (r *rig) receiveStream(network, address string) {
	got := r.newTally(network)
	listener := testutil.Must(net.Listen(network, address))
	r.Cleanup(func() { listener.Close() })
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			for lines := bufio.NewScanner(conn); lines.Scan(); {
				r.stall.RLock()
				got.add(lines.Bytes())
				r.stall.RUnlock()
			}
			conn.Close()
		}
	}()
}

func (r *rig) readRecordings() {
	frames := r.newTally("pcap")
	for _, path := range testutil.Must(filepath.Glob("disk/feed.pcapng*")) {
		reader, err := pcapgo.NewNgReader(bytes.NewReader(testutil.Must(os.ReadFile(path))), pcapgo.DefaultNgReaderOptions)
		for err == nil {
			var frame []byte
			if frame, _, err = reader.ReadPacketData(); err == nil {
				frames.add(frame)
			}
		}
		if !errors.Is(err, io.EOF) {
			r.Errorf("%s: %v", path, err)
		}
	}
	lines := r.newTally("json")
	for _, path := range testutil.Must(filepath.Glob("disk/feed.json*")) {
		for line := range bytes.Lines(testutil.Must(os.ReadFile(path))) {
			var datagram struct{ Payload []byte }
			if json.Unmarshal(line, &datagram) == nil { // a full disk cuts a line short
				lines.add(datagram.Payload)
			}
		}
	}
}

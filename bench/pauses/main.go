//go:build linux

// Pauses measures what an engine loses while it shares its process with a busy HTTP
// server. It needs root, and makes two network namespaces joined by a veth pair.
//
//	go build -o /tmp/pauses ./bench/pauses && sudo /tmp/pauses -backend afxdp -ring 4096
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"os"
	"os/exec"
	"strconv"
	"syscall"
	"time"

	"github.com/millrace-io/millrace/engine"
	"github.com/millrace-io/millrace/flow"
	"github.com/millrace-io/millrace/tile"
)

const (
	roleVariable = "PAUSES_ROLE"
	address      = "198.18.0.2:9000" // for both UDP and HTTP
	payloadSize  = 200
)

var (
	backend  = flag.String("backend", "afxdp", "afxdp or socket")
	ring     = flag.Int("ring", 0, "frames in the receive ring; 0 for the default")
	rate     = flag.Int("rate", 100_000, "datagrams a second")
	clients  = flag.Int("clients", 16, "HTTP clients, each with one request at a time")
	duration = flag.Duration("for", 4*time.Second, "how long to send")
)

func main() {
	flag.Parse()
	var err error
	switch os.Getenv(roleVariable) {
	case "service":
		err = serve()
	case "peer":
		err = load()
	default:
		err = inNewNamespace("service").Run()
	}
	if err != nil {
		log.Fatal(err)
	}
}

func inNewNamespace(role string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env = append(os.Environ(), roleVariable+"="+role)
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	cmd.Stdout, cmd.Stderr = os.Stdout, os.Stderr
	return cmd
}

func shell(script string) error {
	if out, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w: %s", script, err, out)
	}
	return nil
}

func serve() error {
	peer := inNewNamespace("peer")
	ready, err := peer.StdinPipe()
	if err != nil {
		return err
	}
	if err := peer.Start(); err != nil {
		return err
	}
	if err := shell(fmt.Sprintf("ip link add near type veth peer far netns %d; ip addr add 198.18.0.2/24 dev near; ip link set near up", peer.Process.Pid)); err != nil {
		return err
	}
	e, err := engine.Open(engine.Config{Interface: "near", Backend: engine.Backend(*backend), RingSize: *ring})
	if err != nil {
		return err
	}
	defer e.Close()
	if _, err := e.AddFlow(engine.FlowConfig{Rule: flow.MustParse("udp:" + address), NewHandler: func(int) tile.Handler { return func(*tile.Batch) {} }}); err != nil {
		return err
	}
	listener, err := net.Listen("tcp", address)
	if err != nil {
		return err
	}
	server := &http.Server{Handler: http.HandlerFunc(respond), ReadHeaderTimeout: time.Minute}
	defer server.Close()
	go func() { _ = server.Serve(listener) }() // if it fails, so does the peer
	if err := e.Start(); err != nil {
		return err
	}
	if _, err := fmt.Fprintln(ready, "go"); err != nil {
		return err
	}
	if err := peer.Wait(); err != nil {
		return err
	}
	ringSize := e.Stats().Tiles[0].RingSize
	if err := e.Close(); err != nil {
		return err
	}
	s := e.Stats()
	var lost uint64
	for _, n := range s.Drops {
		lost += n
	}
	fmt.Printf("%s, ring %d: delivered %d, lost %d (%.2f%%), longest pause %v\n",
		*backend, ringSize, s.Delivered, lost, 100*float64(lost)/float64(lost+s.Delivered), s.Tiles[0].LongestPollGap.Round(time.Millisecond))
	return nil
}

// respond computes and allocates, as a service does.
func respond(w http.ResponseWriter, _ *http.Request) {
	records := map[string][]int{}
	for i := range 2000 {
		records[strconv.Itoa(i)] = make([]int, 16)
	}
	body, _ := json.Marshal(records) // these types cannot fail
	fmt.Fprintln(w, len(body))
}

// load waits for the service, and then sends requests and datagrams.
func load() error {
	var word string
	if _, err := fmt.Scanln(&word); err != nil {
		return errors.New("the service did not start")
	}
	if err := shell("ip addr add 198.18.0.1/24 dev far; ip link set far up"); err != nil {
		return err
	}
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: *clients}, Timeout: 10 * time.Second}
	if err := get(client); err != nil { // this also resolves the neighbour
		return err
	}
	failed := make(chan error, *clients)
	for range *clients {
		go func() {
			for {
				if err := get(client); err != nil {
					failed <- err
					return
				}
			}
		}()
	}
	if err := sendPaced(); err != nil {
		return err
	}
	select {
	case err := <-failed:
		return err
	default:
		return nil
	}
}

func get(client *http.Client) error {
	response, err := client.Get("http://" + address)
	if err != nil {
		return err
	}
	_, err = io.Copy(io.Discard, response.Body)
	return errors.Join(err, response.Body.Close())
}

func sendPaced() error {
	conn, err := net.Dial("udp", address)
	if err != nil {
		return err
	}
	defer conn.Close()
	payload, sent := make([]byte, payloadSize), 0
	for start := time.Now(); time.Since(start) < *duration; time.Sleep(time.Millisecond) {
		for due := int(min(time.Since(start), *duration).Seconds() * float64(*rate)); sent < due; sent++ {
			if _, err := conn.Write(payload); err != nil {
				return err
			}
		}
	}
	fmt.Printf("sent %d; ", sent)
	return nil
}

package main

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"syscall"
	"time"
)

// A peer is the command that runs in the wire's namespace.
type peer struct {
	pid     int
	done    chan error
	drained chan struct{}
}

func startPeer(command string) (*peer, error) {
	r, w, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer w.Close()
	cmd := exec.Command("sh", "-c", command)
	cmd.Stdout, cmd.Stderr = w, w
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	p := &peer{cmd.Process.Pid, make(chan error, 1), make(chan struct{})}
	go func() { p.done <- cmd.Wait() }()
	go func() {
		defer close(p.drained)
		lines := bufio.NewScanner(r)
		for lines.Buffer(nil, 1<<30); lines.Scan(); {
			fmt.Println("peer:", lines.Text())
		}
	}()
	return p, nil
}

// stop ends the command's process group and prints the last of its output.
func (p *peer) stop() {
	_ = syscall.Kill(-p.pid, syscall.SIGKILL) // it may have ended already
	select {
	case <-p.drained:
	case <-time.After(time.Second):
	}
}

package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/millrace-io/millrace/internal/host/affinity"
)

// A process is a program under test.
type process struct {
	cmd   *exec.Cmd
	log   string
	stdin io.Closer // testpmd runs until this closes
	ended chan struct{}
}

// start runs a program, and waits until it has printed ready. It must be killed.
func (s *session) start(ready, name string, args ...string) (*process, error) {
	log, err := os.CreateTemp(s.dir, "log")
	if err != nil {
		return nil, err
	}
	defer log.Close()
	p := &process{cmd: exec.Command(name, args...), log: log.Name(), ended: make(chan struct{})}
	p.cmd.Stdout, p.cmd.Stderr, p.cmd.SysProcAttr = log, log, &syscall.SysProcAttr{Pdeathsig: unix.SIGKILL}
	p.cmd.Env = append(os.Environ(), "RUNTIME_DIRECTORY="+s.dir) // for DPDK's files
	if p.stdin, err = p.cmd.StdinPipe(); err != nil {
		return nil, err
	}
	started := make(chan error)
	go func() {
		defer close(p.ended)
		runtime.LockOSThread() // Pdeathsig kills the program when this thread ends
		err := p.cmd.Start()
		started <- err
		if err == nil {
			_ = p.cmd.Wait() // any end before kill is a failure
		}
	}()
	if err := <-started; err != nil {
		return nil, err
	}
	if err := p.await("be ready", func() bool { return strings.Contains(p.output(), ready) }); err != nil {
		p.kill()
		return nil, err
	}
	return p, nil
}

func (s *session) startMillrace(args string) (*process, error) {
	return s.start("\tready", s.millrace, strings.Fields(args)...)
}

func (p *process) output() string {
	text, _ := os.ReadFile(p.log) // an error reads as silence
	return string(text)
}

func (p *process) await(what string, done func() bool) error {
	for deadline := time.Now().Add(20 * time.Second); !done(); time.Sleep(time.Millisecond) {
		select {
		case <-p.ended:
			return fmt.Errorf("%v ended early, with %v:\n%s", p.cmd.Args, p.cmd.ProcessState, p.output())
		default:
		}
		if time.Now().After(deadline) {
			return fmt.Errorf("%v did not %s:\n%s", p.cmd.Args, what, p.output())
		}
	}
	return nil
}

func (p *process) kill() {
	_ = p.cmd.Process.Kill() // it may have ended
	<-p.ended
}

// freeze returns once every thread has stopped. It lets two programs that spin
// take turns of milliseconds, so that both meet the same noise.
func (p *process) freeze() error {
	if err := p.cmd.Process.Signal(unix.SIGSTOP); err != nil {
		return fmt.Errorf("%v: %w:\n%s", p.cmd.Args, err, p.output())
	}
	for {
		if err := unix.Waitid(unix.P_PID, p.cmd.Process.Pid, new(unix.Siginfo), unix.WSTOPPED, nil); !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

func (p *process) thaw() error { return p.cmd.Process.Signal(unix.SIGCONT) }

// cpuTime is that of all its threads, in the kernel too.
func (p *process) cpuTime() time.Duration {
	const schedulerClock = 2 // as clock_getcpuclockid makes it
	return readClock(int32(^p.cmd.Process.Pid<<3 | schedulerClock))
}

func threadCPUTime() time.Duration { return readClock(unix.CLOCK_THREAD_CPUTIME_ID) }

func readClock(id int32) time.Duration {
	var now unix.Timespec
	_ = unix.ClockGettime(id, &now) // fails only once the process has ended, which freeze reports
	return time.Duration(now.Nano())
}

// twoCPUs returns one CPU for the benchmark, and one for the program under test.
func twoCPUs() (own, tested int, err error) {
	cpus, err := affinity.Allowed()
	if err != nil {
		return 0, 0, err
	} else if len(cpus) < 2 {
		return 0, 0, skipped("needs two CPUs")
	}
	return cpus[0], cpus[len(cpus)-1], nil
}

// onCPU measures on a pinned thread, which ends afterwards.
func onCPU(cpu int, measure func() (result, error)) (r result, err error) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread()
		if err = affinity.Pin(cpu); err == nil {
			r, err = measure()
		}
	}()
	<-done
	return r, err
}

// turns gives the full run three times as many.
func (s *session) turns(quick int) int {
	if s.quick {
		return quick
	}
	return 3 * quick
}

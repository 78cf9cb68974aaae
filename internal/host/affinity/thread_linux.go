package affinity

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// Allowed lists the CPUs that the process may run on.
func Allowed() ([]int, error) {
	var set unix.CPUSet
	if err := unix.SchedGetaffinity(unix.Getpid(), &set); err != nil {
		return nil, fmt.Errorf("reading the CPU affinity: %w", err)
	}
	var cpus []int
	for cpu := range MaxCPUs {
		if set.IsSet(cpu) {
			cpus = append(cpus, cpu)
		}
	}
	return cpus, nil
}

// Pin confines the calling thread, which its goroutine must have locked, to a CPU.
func Pin(cpu int) error {
	var set unix.CPUSet
	set.Set(cpu)
	if err := unix.SchedSetaffinity(0, &set); err != nil {
		return fmt.Errorf("pinning to CPU %d: %w", cpu, err)
	}
	return nil
}

// Check reports whether threads can be pinned to each of the CPUs. It tries
// them, because isolated CPUs are usable although Allowed leaves them out.
func Check(cpus []int) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		var before unix.CPUSet
		err := unix.SchedGetaffinity(0, &before)
		for i := 0; i < len(cpus) && err == nil; i++ {
			if err = Pin(cpus[i]); err != nil {
				err = fmt.Errorf("%w: it is offline, or outside this process's cpuset; choose another", err)
			}
		}
		if unix.SchedSetaffinity(0, &before) == nil {
			runtime.UnlockOSThread()
		}
		result <- err
	}()
	return <-result
}

// ThreadID tells the caller from all other goroutines, if it has locked its thread.
func ThreadID() int64 { return int64(unix.Gettid()) }

// OnMainThread reports whether pinning the caller would pass for pinning the process.
func OnMainThread() bool { return unix.Gettid() == unix.Getpid() }

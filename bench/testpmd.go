package main

import (
	"fmt"
	"strings"
)

// startTestpmd runs DPDK's AF_XDP driver on one CPU. Its bursts are as large as
// ours. Busy polling is off on both sides, as veth has no use for it.
func (s *session) startTestpmd(v *veth, cpu int, mode string) (*process, error) {
	args := fmt.Sprintf("-oL dpdk-testpmd --lcores 0@%[1]d,1@%[1]d --no-huge -m 256 --no-pci --no-shconf --no-telemetry --vdev net_af_xdp,iface=%s,busy_budget=0"+
		" -- --total-num-mbufs 8192 --no-mlockall --burst 64 --forward-mode %s", cpu, v.name, mode)
	return s.start("Press enter to exit", "stdbuf", strings.Fields(args)...)
}

// againstTestpmd starts millrace and testpmd, each on its own veth pair and both
// on one CPU, and measures on another. They are frozen when measure is called.
func (s *session) againstTestpmd(
	commands func(n *network) (millrace, testpmdMode string), measure func(n *network, ours, peer *process) (result, error),
) (r result, err error) {
	if err := needTools("dpdk-testpmd", "stdbuf"); err != nil {
		return r, err
	}
	own, tested, err := twoCPUs()
	if err != nil {
		return r, err
	}
	n, err := s.newNetwork()
	if err != nil {
		return r, err
	}
	defer n.close()
	command, mode := commands(n)
	ours, err := s.startMillrace(fmt.Sprintf("%s --interface %s --backend afxdp --xdp-mode copy --cpus %d", command, n.ours.name, tested))
	if err != nil {
		return r, err
	}
	defer ours.kill()
	if err := ours.freeze(); err != nil {
		return r, err
	}
	peer, err := s.startTestpmd(&n.peer, tested, mode)
	if err != nil {
		return r, err
	}
	defer peer.kill()
	if err := peer.freeze(); err != nil {
		return r, err
	}
	return onCPU(own, func() (result, error) { return measure(n, ours, peer) })
}

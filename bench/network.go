package main

// networkBenchmarks are those in which the kernel's network stack takes part.
var networkBenchmarks = []benchmark{
	{"afxdp_rx", true, receiveAFXDP},
	{"socket_rx", true, receiveSocket},
	{"gen", true, generate},
	{"forward_udp", false, forward},
	{"echo_afxdp", false, echoLatency("afxdp")},
	{"echo_socket", false, echoLatency("socket")},
	{"idle_afxdp", false, idle("afxdp")},
	{"idle_socket", false, idle("socket")},
}

module github.com/millrace-io/millrace/test/interop

go 1.26.0

require (
	github.com/miekg/dns v1.1.73
	github.com/millrace-io/millrace v0.0.0
	github.com/quic-go/quic-go v0.66.0
	golang.org/x/sync v0.25.0
)

require (
	github.com/cilium/ebpf v0.22.0 // indirect
	github.com/google/go-cmp v0.7.0 // indirect
	github.com/jsimonetti/rtnetlink/v2 v2.3.0 // indirect
	github.com/mdlayher/netlink v1.11.2 // indirect
	github.com/mdlayher/socket v0.6.0 // indirect
	go.uber.org/goleak v1.3.0 // indirect
	golang.org/x/crypto v0.57.0 // indirect
	golang.org/x/net v0.59.0 // indirect
	golang.org/x/sys v0.50.0 // indirect
)

replace github.com/millrace-io/millrace => ../..

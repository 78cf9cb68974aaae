// Package interop runs other people's libraries, unmodified, over the engine's
// PacketConn. It is a module of its own, so that millrace does not depend on them.
//
//	go test ./...                         sockets, and as root AF_XDP
//	MILLRACE_VM=1 go test -tags vm ./...  also mlx5, in a guest
package interop

package deliver

import (
	"errors"
	"io/fs"
	"net"
	"net/netip"
	"os"
	"strconv"
	"strings"

	"github.com/millrace-io/millrace/internal/app/output/kind"
	"github.com/millrace-io/millrace/internal/app/output/resolve"
)

// An Endpoint says where to connect, and with which files. No error about its text
// quotes that text, which may hold a secret by mistake.
type Endpoint struct {
	// Address is HOST:PORT, or the path of a Unix socket.
	Address string
	Unix    bool

	// CredentialsFile holds a secret, which ParseCredentials reads.
	CredentialsFile  string
	ParseCredentials func(text string) (Credentials, error)

	host, port                string
	tls                       bool
	caFile, certFile, keyFile string
	serverName                string
}

// TLSOptions returns the options that every endpoint has.
func (e *Endpoint) TLSOptions() []kind.Option {
	return []kind.Option{
		kind.Flag("tls", &e.tls),
		FileOption("ca", &e.caFile),
		FileOption("cert", &e.certFile),
		FileOption("key", &e.keyFile),
		kind.NewOption("server-name", "NAME", &e.serverName, parseHost, func(name string) string { return name }),
	}
}

// FileOption binds an option that names a file. The file must exist, as that is
// all that tells its name from a secret typed in its place, and a text that is
// accepted becomes the output's name in logs and metrics.
func FileOption(name string, path *string) kind.Option {
	parse := func(text string) (string, error) {
		info, err := os.Stat(text)
		if errors.Is(err, fs.ErrPermission) || err == nil && info.Mode().IsRegular() {
			return text, nil
		}
		return "", errors.New("no regular file has this name; give the path of a file, and never the secret itself")
	}
	return kind.NewOption(name, "FILE", path, parse, func(path string) string { return path })
}

// SplitTarget divides HOST:PORT/NAME, and refuses what looks like a URL.
func SplitTarget(target, form string) (address, name string, err error) {
	if strings.Contains(target, "@") {
		return "", "", errors.New("want " + form + ", with no user or password in it; credentials come from files")
	}
	if strings.HasPrefix(target, "//") {
		return "", "", errors.New("want " + form + ", with no // before the host")
	}
	address, name, _ = strings.Cut(target, "/")
	return address, name, nil
}

// ParseAddress reads HOST:PORT, and gives Address its one spelling.
func (e *Endpoint) ParseAddress(address, form string) error {
	host, portText, err := net.SplitHostPort(address)
	if err != nil {
		return errors.New("want " + form + ", with an IPv6 address in brackets")
	}
	if e.host, err = parseHost(host); err != nil {
		return err
	}
	port, err := kind.ParseNumber(portText, 1, 65535)
	if err != nil {
		return errors.New("the port must be a number from 1 to 65535")
	}
	e.port = strconv.Itoa(port)
	e.Address = net.JoinHostPort(e.host, e.port)
	return e.CheckTLS()
}

func parseHost(host string) (string, error) {
	if addr, err := netip.ParseAddr(host); err == nil {
		return addr.Unmap().String(), nil
	}
	if !resolve.IsName(host) {
		return "", errors.New("the host is neither an address nor a name")
	}
	return strings.ToLower(host), nil
}

// CheckTLS refuses options of TLS that do not go together.
func (e *Endpoint) CheckTLS() error {
	switch {
	case !e.tls && e.caFile+e.certFile+e.keyFile+e.serverName != "":
		return errors.New("ca=, cert=, key= and server-name= need the option tls")
	case (e.certFile == "") != (e.keyFile == ""):
		return errors.New("a client certificate needs both cert= and key=")
	case e.tls && e.Unix && e.serverName == "":
		return errors.New("tls on a Unix socket needs server-name=")
	}
	return nil
}

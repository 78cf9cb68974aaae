package deliver

import (
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

const maxFileSize = 4 << 20

// Credentials are what an output logs in with.
type Credentials struct {
	User   string // empty if the secret stands alone
	Secret string
}

// ParsePassword reads USER:PASSWORD.
func ParsePassword(text string) (Credentials, error) {
	user, password, _ := strings.Cut(text, ":")
	if user == "" || password == "" || strings.ContainsAny(text, "\r\n") {
		return Credentials{}, errors.New("want one line, USER:PASSWORD")
	}
	return Credentials{user, password}, nil
}

// secrets are the contents of an endpoint's files.
type secrets struct {
	tls         *tls.Config // nil without TLS
	credentials Credentials
}

func (e *Endpoint) readSecrets() (s secrets, err error) {
	if e.tls {
		if s.tls, err = e.readTLS(); err != nil {
			return secrets{}, err
		}
	}
	if e.CredentialsFile == "" {
		return s, nil
	}
	text, err := readFile(e.CredentialsFile)
	if err != nil {
		return secrets{}, err
	}
	if s.credentials, err = e.ParseCredentials(strings.TrimRight(string(text), "\r\n")); err != nil {
		return secrets{}, fmt.Errorf("%s: %w", e.CredentialsFile, err)
	}
	return s, nil
}

func (e *Endpoint) readTLS() (*tls.Config, error) {
	// Records of full size let a stream tell which messages a receiver could read.
	config := &tls.Config{MinVersion: tls.VersionTLS12, ServerName: e.serverName, DynamicRecordSizingDisabled: true}
	if e.caFile != "" {
		pem, err := readFile(e.caFile)
		if err != nil {
			return nil, err
		}
		config.RootCAs = x509.NewCertPool()
		if !config.RootCAs.AppendCertsFromPEM(pem) {
			return nil, fmt.Errorf("ca=%s holds no certificate in PEM form", e.caFile)
		}
	}
	if e.certFile == "" {
		return config, nil
	}
	cert, certErr := readFile(e.certFile)
	key, keyErr := readFile(e.keyFile)
	if err := errors.Join(certErr, keyErr); err != nil {
		return nil, err
	}
	pair, err := tls.X509KeyPair(cert, key)
	if err != nil {
		return nil, fmt.Errorf("cert=%s and key=%s must be a certificate and its key, in PEM form with no passphrase: %w", e.certFile, e.keyFile, err)
	}
	config.Certificates = []tls.Certificate{pair}
	return config, nil
}

// readFile does not wait if a pipe has taken the file's place.
func readFile(path string) ([]byte, error) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() || info.Size() > maxFileSize {
		return nil, fmt.Errorf("%s must be a regular file of at most %d MiB", path, maxFileSize>>20)
	}
	return io.ReadAll(f)
}

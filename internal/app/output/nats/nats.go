// Package nats publishes a NATS message for each packet.
package nats

import (
	"context"
	"crypto/rand"
	"errors"
	"regexp"
	"strings"

	"github.com/millrace-io/millrace/internal/app/output/deliver"
	"github.com/millrace-io/millrace/internal/app/output/kind"
)

const (
	form             = "nats:HOST:PORT/SUBJECT"
	maxSubjectLength = 255
	// jwtMarker is in the .creds files that the NATS tools write.
	jwtMarker = "BEGIN NATS USER JWT"
)

// Kind is the output nats.
var Kind = kind.Kind{
	Name: "nats", Form: form, Queued: true, Credentials: true, Events: deliver.Events,
	New: func() kind.Config { return new(config) },
}

// NATS allows more, but this leaves out wildcards and the punctuation of a URL's secrets.
var subjectName = regexp.MustCompile(`^[\pL\pN_$/-]+(\.[\pL\pN_$/-]+)*$`)

type config struct {
	endpoint        deliver.Endpoint
	subject         string
	jetStream       bool
	credentialsFile string
	tokenFile       string
	// idPrefix keeps this output's message IDs apart from all others'.
	idPrefix string
}

func (c *config) Options() []kind.Option {
	options := append([]kind.Option{kind.Flag("jetstream", &c.jetStream)}, c.endpoint.TLSOptions()...)
	return append(options, deliver.FileOption("credentials", &c.credentialsFile), deliver.FileOption("token-file", &c.tokenFile))
}

func (c *config) Parse(target string) (kind.Description, error) {
	address, subject, err := deliver.SplitTarget(target, form)
	if err != nil {
		return kind.Description{}, err
	}
	if err := c.endpoint.ParseAddress(address, form); err != nil {
		return kind.Description{}, err
	}
	if !subjectName.MatchString(subject) || len(subject) > maxSubjectLength {
		return kind.Description{}, errors.New("want " + form + ", with a subject of up to 255 bytes: words of letters, digits and _-$/, joined by dots")
	}
	if c.credentialsFile != "" && c.tokenFile != "" {
		return kind.Description{}, errors.New("give either credentials= or token-file=")
	}
	c.subject = subject
	return kind.Description{Target: c.endpoint.Address + "/" + subject}, nil
}

func (c *config) Prepare(_ context.Context, env kind.Env) (kind.Output, error) {
	c.idPrefix = rand.Text() + "-"
	c.endpoint.CredentialsFile = c.credentialsFile
	c.endpoint.ParseCredentials = parseCredentials
	if c.tokenFile != "" {
		c.endpoint.CredentialsFile = c.tokenFile
		c.endpoint.ParseCredentials = parseToken
	}
	return deliver.New(&c.endpoint, env, c.connect, deliver.TooLarge, deliver.Rejected)
}

func parseCredentials(text string) (deliver.Credentials, error) {
	if strings.Contains(text, jwtMarker) {
		return deliver.Credentials{Secret: text + "\n"}, nil
	}
	credentials, err := deliver.ParsePassword(text)
	if err != nil {
		return credentials, errors.New("want one line, USER:PASSWORD, or a .creds file; a token goes in token-file=")
	}
	return credentials, nil
}

func parseToken(text string) (deliver.Credentials, error) {
	if text == "" || strings.ContainsAny(text, "\r\n") {
		return deliver.Credentials{}, errors.New("want one line, the token")
	}
	return deliver.Credentials{Secret: text}, nil
}

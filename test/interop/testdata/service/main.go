// Service is the least program that embeds an engine from another module.
package main

import (
	"fmt"
	"log"

	"github.com/millrace-io/millrace/engine"
)

func main() {
	e, err := engine.Open(engine.Config{})
	if err != nil {
		log.Fatal(err)
	}
	defer e.Close()
	fmt.Println(e.Info().Backend)
}

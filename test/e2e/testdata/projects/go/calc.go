// Calc checks itself without package testing, which would take long to compile.
package main

import "example.org/answer"

func add(a, b int) int { return a + b }

func main() {
	if add(40, 2) != answer.Answer {
		panic("wrong sum")
	}
}

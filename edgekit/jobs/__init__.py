"""The jobs: each is a public function and the command of the same name."""

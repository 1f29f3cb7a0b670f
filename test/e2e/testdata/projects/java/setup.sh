mkdir -p ~/.m2/repository/answer "$REGISTRY/answer"
echo 'package answer; public class Answer { public static int value() { return 42; } }' >"$REGISTRY/answer/Answer.java"
javac "$REGISTRY/answer/Answer.java"
jar cf ~/.m2/repository/answer/answer.jar -C "$REGISTRY" answer

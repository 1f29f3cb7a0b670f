public class Calc {
    static int add(int a, int b) {
        return a + b;
    }

    public static void main(String[] arguments) {
        if (!System.getProperty("java.home").contains(".sdkman")) {
            throw new AssertionError("this is not the developer's Java");
        }
        if (add(40, 2) != answer.Answer.value()) {
            throw new AssertionError("wrong sum");
        }
    }
}
